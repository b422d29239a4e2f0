"""Time and memory on random networks in the shapes of VGG-16, MobileNet v2, a U-Net and a CIFAR-100 ResNet.

    python benchmarks/width.py FOLDER [--networks NAME...] [--tasks TASK...] [--timeout S]

The networks are written into the folder, each with an image, unless they are there already. Every cell of the table
comes from a fresh process. Its seconds leave out imports and loading, and its peak memory is that of the whole process.

The property is that the top class keeps its lead: over all others in a classifier, and at a few pixels in the U-Net.
One pixel seldom changes a class, so the attack has only to lower the lead as far as some known point of the box does.
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
import onnxruntime
from shaped_networks import NETWORKS, random_network

import relucid
from relucid import Y, any_of, box

TASKS = "loading", "attack", "bounds", "proof"
FREE_INPUTS = "pixel", "all"
ARITHMETICS = "real", "float32"
ATTACK_EPSILONS = {"pixel": 1.0, "all": 8 / 255}
TINY_EPSILONS = {"pixel": 1e-4, "all": 1e-8}  # for bounds and proofs
CORNERS_TRIED = 8
PIXELS_READ = 4  # of the U-Net's output, in a row from its middle
PATIENCE_SECONDS = 120  # beyond the time limit, for start-up and loading


def files_of(folder, name):
    return folder / f"{name}.onnx", folder / f"{name}.npy"


def write_network(folder, name):
    model, image = random_network(name)
    model_file, image_file = files_of(folder, name)
    model_file.write_bytes(model.SerializeToString())
    np.save(image_file, image)  # last, so that it marks a whole model


def box_around(image, free, epsilon):
    radius = np.zeros(image.shape)
    if free == "all":
        radius[:] = epsilon
    else:
        middle = image.shape[-1] // 2
        radius[..., middle, middle] = epsilon
    return np.clip(image - radius, 0, 1), np.clip(image + radius, 0, 1)


def rival_pairs(outputs):
    """Positions (winner, rival) in the flat outputs, which are [1, class] or [1, class, row, column]."""
    positions = np.arange(outputs.size).reshape(outputs.shape[1:])
    if positions.ndim == 1:
        contests = [positions]
    else:
        middle = positions.shape[-1] // 2
        contests = positions[:, middle, middle : middle + PIXELS_READ].T
    pairs = []
    for classes in contests:
        winner = classes[outputs.ravel()[classes].argmax()]
        pairs += [(int(winner), int(rival)) for rival in classes if rival != winner]
    return pairs


def pose(folder, name, task, free, epsilon):
    """The box, the pairs of outputs, and the lead at or below which a pair shows the unwanted behaviour."""
    model_file, image_file = files_of(folder, name)
    image, session = np.load(image_file), onnxruntime.InferenceSession(model_file)
    low, high = box_around(image, free, epsilon)
    pairs = rival_pairs(session.run(None, {"image": image})[0])
    if task != "attack":
        return low, high, pairs, 0.0

    def least_lead(point):
        outputs = session.run(None, {"image": point.astype(np.float32)})[0].ravel()
        return min(float(outputs[winner] - outputs[rival]) for winner, rival in pairs)

    random = np.random.default_rng(0)
    reached = min(least_lead(np.where(random.random(image.shape) < 0.5, low, high)) for _ in range(CORNERS_TRIED))
    return low, high, pairs, max(0.0, 0.9 * reached + 0.1 * least_lead(image))


def measure(model_file, task, question, options):
    """One cell of the table."""
    load_network, started = relucid.load_network, time.perf_counter()
    network, outcome = load_network(model_file), "loaded"
    if task != "loading":
        low, high, pairs, lead = question
        started = time.perf_counter()
        if task == "bounds":
            ranges = relucid.bounds(network, box(low, high), **options)
            outcome = f"{ranges.verdict}, widest {np.max(ranges.upper - ranges.lower, initial=0):.2g}"
        else:
            unwanted = any_of([Y[winner] - Y[rival] <= lead for winner, rival in pairs])
            outcome = relucid.verify(network, box(low, high) & unwanted, **options).verdict
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{outcome}, {seconds:.2f} s, {peak / 1024:.0f} MB"


def _send_result(sender, function, arguments):
    sender.send(function(*arguments))


def in_fresh_process(function, *arguments, seconds=None):
    """The function's result, or else words on why there is none.

    A child's peak memory starts from its parent's, so the parent leaves all large work to children.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(sender, function, arguments))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else "stopped"
    except EOFError:
        return "crashed"
    finally:
        child.join(5)
        child.kill()


def print_rows(name, arguments):
    folder, tasks = arguments.folder, arguments.tasks
    model_file, image_file = files_of(folder, name)
    if not (model_file.exists() and image_file.exists()):
        in_fresh_process(write_network, folder, name)
    tiny_epsilons = {"pixel": arguments.pixel_epsilon, "all": arguments.all_epsilon}
    questions = {}
    for task, free in itertools.product(set(tasks) - {"loading"}, arguments.free):
        epsilon = ATTACK_EPSILONS[free] if task == "attack" else tiny_epsilons[free]
        questions[task, free] = in_fresh_process(pose, folder, name, task, free, epsilon)
    seconds = arguments.timeout + PATIENCE_SECONDS
    for row, (free, arithmetic) in enumerate(itertools.product(arguments.free, arguments.arithmetics)):
        options = {"timeout": arguments.timeout, "threads": arguments.threads, "arithmetic": arithmetic}
        print(f"| {name} | {free} | {arithmetic} |", end="", flush=True)
        for task in tasks:
            if task == "loading" and row > 0:
                cell = ""  # it is the same for every row
            else:
                question = questions.get((task, free))
                cell = in_fresh_process(measure, model_file, task, question, options, seconds=seconds)
            print(f" {cell} |", end="", flush=True)
        print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS, help="with none, only write the networks")
    parser.add_argument("--free", nargs="+", choices=FREE_INPUTS, default=FREE_INPUTS, help="which inputs may move")
    parser.add_argument("--arithmetics", nargs="+", choices=ARITHMETICS, default=ARITHMETICS)
    parser.add_argument("--pixel-epsilon", type=float, default=TINY_EPSILONS["pixel"], help="for bounds and proofs")
    parser.add_argument("--all-epsilon", type=float, default=TINY_EPSILONS["all"], help="likewise, with all free")
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds for each cell")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    columns = ["network", "free", "arithmetic", *arguments.tasks]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|", flush=True)
    for name in arguments.networks:
        print_rows(name, arguments)


if __name__ == "__main__":
    main()
