"""CPU time and peak memory of every command and every public function, on a small and on a large random network.

    taskset -c 0 python benchmarks/time_commands.py [WORD]... [--model FILE.onnx]...

With words, it runs only the rows that contain one. With models, it runs on those, for inputs in [0, 1]. Each cell has a
process of its own, and includes start-up. The queries are easy and every search has a short limit, so what this shows
is the cost around the search: imports, reading, measuring, drawing and writing. The exit status is 1 if a row fails.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NETWORKS = {"small": ("dense", 16, 2, 8), "large": ("convolutional", 16, 3, 3072)}  # as `random_model` takes them
SAMPLES, ROWS, EPSILON = 200, 5, 1e-4
QUERY, REGION = "query.vnnlib --network model.onnx", "model.onnx query.vnnlib"
WITHOUT_A_NETWORK = "supports --onnx-operators", "warmup", "demo"
COMMANDS = (
    *WITHOUT_A_NETWORK,
    f"verify {QUERY} --timeout 5",
    f"verify {QUERY} --certificate proof.cert --timeout 5",
    f"check proof.cert {QUERY} --timeout 5",
    f"vnncomp {REGION} result.txt --timeout 5",
    "batch instances.csv --out results.csv",
    f"bounds {QUERY} --timeout 5",
    f"bounds {QUERY} --domain zonotope --plot sets.png --timeout 5",
    f"robust model.onnx --input input.npy --epsilon {EPSILON} --timeout 5",
    "robust model.onnx --input input.npy --epsilon 1 --picture witness.png --timeout 5",
    f"robust model.onnx --data data.npy --epsilon {EPSILON} --limit {ROWS} --timeout 1",
    "radius model.onnx --input input.npy --timeout 1",
    "reach model.onnx --class 0 --margin 0 --timeout 1",
    "features data.csv",
    f"fair {REGION} --sensitive 0 --timeout 1",
    f"maximize {REGION} --output Y_0 --timeout 1",
    f"minimize {REGION} --output Y_0 --timeout 1",
    f"monotone {REGION} --increasing 0 --output 0 --timeout 1",
    f"lipschitz {REGION} --timeout 1",
    "reduce model.onnx --method prune-correlation --data data.npy --out correlated.onnx",
    "reduce model.onnx --method quantize --activations static --data data.npy --out quantized.onnx",
    "reduce model.onnx --method exact --query query.vnnlib --out exact.onnx",
    "compare model.onnx pruned.onnx query.vnnlib --tolerance 100 --timeout 5",
    f"verify {QUERY} --via pruned.onnx --timeout 5",
    f"export {QUERY} --to smt2 --out query.smt2",
    f"export {QUERY} --to lp --out query.lp",
    f"export {QUERY} --to rlv --out query.rlv",
    "planet query.rlv --timeout 2",
    f"study model.onnx --data data.npy --epsilons {EPSILON} --images 1 --amounts 0.1 --timeout 0.3",
    f"tune model.onnx --data data.npy --epsilon {EPSILON} --max-accuracy-loss 1 --timeout 4 --out tuned",
)
PRELUDE = f"""
import numpy as np
import relucid
model, query, centre, epsilon = "model.onnx", "query.vnnlib", np.load("input.npy"), {EPSILON}
low, high = centre - epsilon, centre + epsilon
def outputs():
    return relucid.load_network(model)(relucid.variables(low, high))
"""
# The other public functions are each the whole work of one of the commands.
CALLS = (
    "load_network(model)",
    "load_property(query)",
    "load_features('features.toml')",
    "box(low, high)",
    "all_of(relucid.X[i] <= 1 for i in range(len(low)))",
    "any_of(relucid.X[i] <= 1 for i in range(len(low)))",
    "variables(low, high)",
    "prove(outputs()[0] <= 100, timeout=5)",
    "maximize(outputs()[0], timeout=1)",
    "minimize(outputs()[0], timeout=1)",
    f"compare_dataset(model, 'pruned.onnx', 'data.npy', epsilon, top_class=True, limit={ROWS}, timeout=1)",
    "radius_dataset(model, 'data.npy', limit=2, timeout=0.5)",
    "compare_domains(model, query, timeout=2)",
    "plot_sets(model, query, out='sets.png', timeout=2)",
    "plot_relaxation(model, relucid.box(centre - 0.1, centre + 0.1), out='relaxation.png', timeout=2)",
    "plot_bisection(model, query, out='bisection.png', timeout=2)",
    "plot_paths(outputs().reshape(-1, 1), out='paths.png', timeout=0.5)",
    "rne(centre + 1, centre + 2, 0.9, 0.8)",
)


def write_inputs(folder, source):
    """`source` is a model's file, or the arguments of `random_model`."""
    import numpy as np
    import onnx
    from scaling import random_model

    import relucid

    model = folder / "model.onnx"
    if isinstance(source, Path):
        shutil.copy(source, model)
    else:
        onnx.save(random_model(*source), model)
    network = relucid.load_network(model)
    inputs, outputs = network.graph.input_size, len(network.variables["Y"])
    data = np.random.default_rng(1).random((SAMPLES, inputs), np.float32)
    np.save(folder / "data.npy", data)
    np.save(folder / "input.npy", data[0])
    np.savetxt(folder / "data.csv", data, "%.4f", ",", header=",".join(f"x{i}" for i in range(inputs)), comments="")
    relucid.draft_features(folder / "data.csv", folder / "features.toml")
    counts = ("X", inputs), ("Y", outputs)
    lines = [f"(declare-const {name}_{i} Real)" for name, count in counts for i in range(count)]
    for i, value in enumerate(data[0].tolist()):
        lines += [f"(assert (>= X_{i} {value - EPSILON:.8f}))", f"(assert (<= X_{i} {value + EPSILON:.8f}))"]
    (folder / "query.vnnlib").write_text("\n".join([*lines, "(assert (>= Y_0 100))"]))
    (folder / "instances.csv").write_text("model.onnx,query.vnnlib,5\n" * ROWS)
    relucid.reduce(model, "prune-units", data=data, out=folder / "pruned.onnx")
    relucid.warmup()


def measured(arguments, folder):
    """Whether Python succeeds with these arguments, and its CPU seconds and peak megabytes, or else its error."""
    line = [sys.executable, *arguments]
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        messages = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status or "Warning" in messages:
        return False, messages.strip().rpartition("\n")[2] + " |"
    return True, f"{usage.ru_utime + usage.ru_stime:.2f} | {usage.ru_maxrss / 1024:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--model", type=Path, action="append", default=[], metavar="FILE.onnx")
    options = parser.parse_args()
    sources = {path.stem: path for path in options.model} or NETWORKS
    rows = {command: ["-m", "relucid", *command.split()] for command in COMMANDS}
    rows |= {call: ["-c", f"{PRELUDE}relucid.{call}"] for call in CALLS}
    has_failed = False
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in sources]
        for folder, source in zip(folders, sources.values(), strict=True):
            folder.mkdir()
            # This process stays small, because a child's peak memory starts from its parent's.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_inputs, (folder, source))
        print("| command or function |", *(f"{name}: CPU s | MB |" for name in sources))
        print("|---" * (1 + 2 * len(sources)) + "|")
        for name, arguments in rows.items():
            if not options.words or any(word in name for word in options.words):
                used = folders[:1] if name in WITHOUT_A_NETWORK else folders
                successes, cells = zip(*(measured(arguments, folder) for folder in used), strict=True)
                has_failed |= not all(successes)
                print(f"| `{name}` |", " | ".join(cells), "|" + " | |" * (len(folders) - len(used)), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
