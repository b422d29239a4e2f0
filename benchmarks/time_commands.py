"""Every command on a small and on a large random network, start-up included.

    taskset -c 0 python benchmarks/time_commands.py [WORD]...

With words, it runs only the command lines that contain one. The queries are easy and every search has a short limit,
so what this shows is the cost around the search: imports, reading, measuring, drawing and writing.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from scaling import random_model

NETWORKS = {"small": ("dense", 16, 2, 8), "large": ("convolutional", 16, 3, 3072)}  # as `random_model` takes them
SAMPLES, ROWS, EPSILON = 500, 10, 1e-4
QUERY = "query.vnnlib --network model.onnx"
COMMANDS = (
    "supports --onnx-operators",
    f"verify {QUERY}",
    f"verify {QUERY} --certificate proof.cert --timeout 5",
    f"check proof.cert {QUERY} --timeout 5",
    "vnncomp model.onnx query.vnnlib result.txt",
    "batch instances.csv --out results.csv",
    f"bounds {QUERY}",
    f"bounds {QUERY} --domain zonotope --plot sets.png --timeout 5",
    f"robust model.onnx --input input.npy --epsilon {EPSILON}",
    "robust model.onnx --input input.npy --epsilon 1 --picture witness.png --timeout 5",
    f"robust model.onnx --data data.npy --epsilon {EPSILON} --limit {ROWS}",
    "radius model.onnx --input input.npy --timeout 2",
    "reach model.onnx --class 0 --margin 0 --timeout 2",
    "reduce model.onnx --method prune-units --data data.npy --out pruned.onnx",
    "reduce model.onnx --method quantize --activations static --data data.npy --out quantized.onnx",
    "reduce model.onnx --method exact --query query.vnnlib --out exact.onnx",
    "compare model.onnx pruned.onnx query.vnnlib --tolerance 100 --timeout 5",
    f"verify {QUERY} --via pruned.onnx --timeout 5",
    f"export {QUERY} --to smt2 --out query.smt2",
    f"export {QUERY} --to lp --out query.lp",
    f"export {QUERY} --to rlv --out query.rlv",
    "planet query.rlv --timeout 5",
    f"study model.onnx --data data.npy --epsilons {EPSILON} --images 1 --amounts 0.1 --timeout 0.3 --out study",
    f"tune model.onnx --data data.npy --epsilon {EPSILON} --max-accuracy-loss 1 --timeout 10 --out tuned",
)


def write_inputs(folder, kind, width, depth, inputs):
    onnx.save(random_model(kind, width, depth, inputs), folder / "model.onnx")
    data = np.random.default_rng(1).random((SAMPLES, inputs), np.float32)
    np.save(folder / "data.npy", data)
    np.save(folder / "input.npy", data[0])
    lines = [f"(declare-const {name}_{i} Real)" for name, count in (("X", inputs), ("Y", 2)) for i in range(count)]
    for i, value in enumerate(data[0].tolist()):
        lines += [f"(assert (>= X_{i} {value - EPSILON:.8f}))", f"(assert (<= X_{i} {value + EPSILON:.8f}))"]
    (folder / "query.vnnlib").write_text("\n".join([*lines, "(assert (>= Y_0 100))"]))
    (folder / "instances.csv").write_text("model.onnx,query.vnnlib,5\n" * ROWS)


def measured(command, folder):
    """Seconds, CPU seconds and peak megabytes, or else the error."""
    line, started = [sys.executable, "-m", "relucid", *command.split()], time.perf_counter()
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        messages = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        return messages.strip().rpartition("\n")[2]
    return f"{time.perf_counter() - started:.2f}, {usage.ru_utime + usage.ru_stime:.2f}, {usage.ru_maxrss / 1024:.0f}"


def main(words):
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in NETWORKS]
        for folder, sizes in zip(folders, NETWORKS.values(), strict=True):
            folder.mkdir()
            write_inputs(folder, *sizes)
        measured("warmup", root)
        print("| command |", *(f"{name}: s, CPU s, MB |" for name in NETWORKS), "\n|---|---|---|")
        for command in COMMANDS:
            if not words or any(word in command for word in words):
                print(f"| `{command}` |", *(f"{measured(command, folder)} |" for folder in folders), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
