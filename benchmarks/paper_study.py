"""Selevenko and Stroeva's study of pruning and dropout, on two engines. It prints the tables of docs/paper-study.md.

python benchmarks/paper_study.py LENET.onnx MNIST_FOLDER [--out DIR] [--timeout S] [--threads N]
"""

import argparse
from pathlib import Path
from statistics import median

import relucid
from relucid.studies.findings import grouped
from relucid.studies.pages import spread

AMOUNTS = {"prune-weights": (0.1, 0.2, 0.3), "dropout": (0.1, 0.2, 0.4, 0.5), "dropout-train": (0.2, 0.5)}
SETTINGS = {"label": 2, "deltas": (30, 40, 50, 60), "seeds": (0, 1, 2), "steps": 1000}


def table(scores):
    print(f"| network | accuracy, % | seconds | decided | flips | largest lead found | RNE |\n{'|---' * 7}|")
    for name, own in grouped(scores, lambda score: score.variant.recipe.name).items():
        cells = [
            name,
            spread(score.variant.accuracy for score in own),
            spread(score.seconds for score in own),
            spread(score.decided for score in own),
            spread(score.flips for score in own),
            spread(score.boundary[0] for score in own),
            "" if own[0].rne is None else spread(score.rne for score in own) + "*" * any(s.is_floored for s in own),
        ]
        print("|", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--out", default="paper-study", help="a run that was cut short resumes from here")
    parser.add_argument("--timeout", type=float, default=4)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    options = SETTINGS | {"data": arguments.data, "timeout": arguments.timeout, "threads": arguments.threads}
    for engine in ("planet", "auto"):
        scores = {}
        for method, amounts in AMOUNTS.items():  # in one folder, so that the original is timed once
            out = Path(arguments.out, engine)
            study = relucid.study(arguments.model, methods=[method], amounts=amounts, engine=engine, out=out, **options)
            scores |= {score.variant: score for score in study.scores}
        print(f"\n## With `--engine {engine}`\n")
        table(scores.values())
        reduced = grouped(list(scores.values())[1:], lambda score: score.variant.recipe.name)
        best = max(reduced, key=lambda name: median(score.rne for score in reduced[name]))
        print(f"\nThe highest median RNE is that of {best}.", flush=True)
