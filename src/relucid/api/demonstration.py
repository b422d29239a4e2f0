"""A tour on the bundled LeNet and MNIST digits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from relucid.api.classifier import radius, reach, robust
from relucid.api.datasets import RobustnessReport, robust_dataset
from relucid.api.loading import load_network
from relucid.core.result import Bracket, Result
from relucid.formats.files import PathLike
from relucid.formats.outputs import make_folder, write_whole

BUNDLE = Path(__file__).parent.parent / "data"
_DIGIT = 3  # its index among the bundled digits, which count 0 to 9 over and over


@dataclass(frozen=True)
class DemoStep:
    """One question of `demo`, with its answer.

    Attributes:
        question: In plain words.
        command: The command line that asks the same, from the demo's folder.
        answer: What the function behind that command returned.
        picture: The file that it drew, if any.
    """

    question: str
    command: str
    answer: Result | Bracket | RobustnessReport
    picture: Path | None = None


def demo(folder: PathLike = "relucid-demo") -> Iterator[DemoStep]:
    """Answer a few questions one by one. The network, the digits and the pictures are left in `folder`."""
    folder = make_folder(folder)
    for name in ("lenet.onnx", "digits.npz"):
        if not (folder / name).exists():
            write_whole(folder / name, (BUNDLE / name).read_bytes())
    network, digits = load_network(BUNDLE / "lenet.onnx"), BUNDLE / "digits.npz"
    one = f"lenet.onnx --input digits.npz --index {_DIGIT}"

    yield DemoStep(
        f"Can this {_DIGIT} be misread when each pixel moves by at most 0.02?",
        f"robust {one} --epsilon 0.02",
        robust(network, digits, 0.02, index=_DIGIT, timeout=10),
    )
    picture = folder / "counterexample.png"
    yield DemoStep(
        "And by at most 0.1?",
        f"robust {one} --epsilon 0.1 --picture {picture.name}",
        robust(network, digits, 0.1, index=_DIGIT, picture=picture, timeout=10),
        picture,
    )
    picture = folder / "nearest.png"
    yield DemoStep(
        "How much noise is safe?",
        f"radius {one} --tolerance 0.005 --picture {picture.name}",
        radius(network, digits, index=_DIGIT, tolerance=0.005, picture=picture, timeout=8),
        picture,
    )
    picture = folder / "most-confident-2.png"
    yield DemoStep(
        "Is there any image at all that it takes for a 2 by a margin of 20?",
        f"reach lenet.onnx --class 2 --margin 20 --picture {picture.name}",
        reach(network, 2, 20, picture=picture, timeout=5),
        picture,
    )
    yield DemoStep(
        "How many of the first 50 digits are robust at 0.02?",
        "robust lenet.onnx --data digits.npz --limit 50 --epsilon 0.02",
        robust_dataset(network, digits, 0.02, limit=50, timeout=1),
    )
