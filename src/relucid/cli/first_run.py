"""`demo` and `warmup`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

import relucid
from relucid.cli import datasets
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import AddCommand, announce_compiling, say


def declare(add: AddCommand) -> None:
    parser = add(demo, "prove and refute properties of a bundled digit classifier, with pictures")
    parser.add_argument(
        "--out", default="relucid-demo", metavar="DIR", help="the folder to fill (default: relucid-demo)"
    )

    add(warmup, "compile the kernels now, so that no query has to")


def _with_bars(steps: Iterator[relucid.DemoStep]) -> Iterator[relucid.DemoStep]:
    """The bar is gone whenever a step is printed."""
    while True:
        with ProgressBar("answering the next question"):
            step = next(steps, None)
        if step is None:
            return
        yield step


def demo(options: Namespace) -> None:
    print("A small convolutional network reads handwritten digits from MNIST (LeCun, Cortes and Burges).", flush=True)
    for step in _with_bars(relucid.demo(options.out)):
        answer = step.answer
        if isinstance(answer, relucid.RobustnessReport):
            sentence = datasets.summary(answer)
        else:
            sentence = f"{answer.verdict}. {answer.reason}"
        print(f"\n{step.question}\n  $ relucid {step.command}\n  {sentence} ({answer.seconds:.2f} s)", flush=True)
        if step.picture and step.picture.exists():
            print(f"  Picture: {step.picture}", flush=True)
    print(f"\nThe network and the digits are in {options.out}, so each command above runs from there.")


def warmup(options: Namespace) -> None:
    with ProgressBar("compiling"):
        relucid.warmup(announce_compiling)
    say("The kernels are ready.")
