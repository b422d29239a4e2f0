"""Put ONNX's own tests of single nodes through relucid's importer, and compare with their expected outputs.

Only the tests whose first input is float32 count. Their float32 inputs are the network's, and their other inputs are
constants. If that is refused, all but the first are made constants, as weights would be. The exit status is 1 if any
reading is wrong.
"""

import argparse
import sys
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import relucid
from relucid.formats.onnx.runtime import opset_range

NEWEST_IR_VERSION = 11  # the tests are written in ONNX's newest, which onnxruntime may not take yet
RELATIVE, ABSOLUTE = 1e-3, 1e-5  # the expected outputs were computed in float32


def is_float32(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype == np.float32


def as_model(case: TestCase, varying: list[int], opset: int) -> onnx.ModelProto:
    """The test's model, with its other inputs as weights."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, NEWEST_IR_VERSION)
    for each in model.opset_import:
        each.version = min(each.version, opset)
    del model.graph.input[:]
    for position, (port, value) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=True)):
        if position in varying:
            model.graph.input.append(onnx.helper.make_tensor_value_info(port.name, onnx.TensorProto.FLOAT, value.shape))
        elif isinstance(value, onnx.TensorProto):
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = port.name
        elif isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
        else:
            raise relucid.InputError("an input is no tensor")
    return model


def compared(case: TestCase, varying: list[int], opset: int) -> str:
    network = relucid.load_network(as_model(case, varying, opset))
    inputs, outputs = case.data_sets[0]
    by_name = {port.name: value for port, value in zip(case.model.graph.output, outputs, strict=True)}
    arrays = [by_name[name] for name in network.replay.outputs]  # without a classifier's labels, for one
    arrays = [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in arrays]
    expected = np.concatenate([np.ravel(each).astype(float) for each in arrays])
    point = np.concatenate([np.ravel(inputs[position]) for position in varying])
    if not np.isfinite(point).all():
        raise relucid.InputError("an input is NaN or infinite")

    def is_expected(values: np.ndarray) -> bool:
        return values.shape == expected.shape and np.allclose(values, expected, RELATIVE, ABSOLUTE, equal_nan=True)

    ours, theirs = network.outputs_at(point.astype(float)[:, None])[:, 0], network.run(point)
    if is_expected(ours):
        return "passed"
    if ours.shape == expected.shape and is_expected(np.where(np.isnan(ours), expected, ours)):
        return "undefined"
    is_as_onnxruntime = np.allclose(ours, theirs, RELATIVE, ABSOLUTE, equal_nan=True)
    return "as onnxruntime" if is_as_onnxruntime else "wrong"


def outcome(case: TestCase, opset: int) -> tuple[str, str]:
    """One of the keys of MEANINGS, and any reason for a refusal."""
    floats = [position for position, value in enumerate(case.data_sets[0][0]) if is_float32(value) and value.size]
    for varying in [floats, [0]] if len(floats) > 1 else [[0]]:
        try:
            return compared(case, varying, opset), ""
        except relucid.InputError as error:
            reason = str(error)
    return "refused", reason


MEANINGS = {
    "passed": "give the expected outputs",
    "as onnxruntime": "give onnxruntime's outputs, which are not the expected ones",
    "undefined": "give them except where there is no real value, as in 0 / 0, about which nothing is proved",
    "refused": "are refused",
    "wrong": "are wrong",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="run only the tests with this in their name")
    parser.add_argument("--refusals", action="store_true", help="list the refusals, with their reasons")
    arguments, opset, names = parser.parse_args(), opset_range()[1], defaultdict(list)
    warnings.simplefilter("ignore")
    for case in collect_testcases():
        inputs = case.data_sets[0][0] if case.data_sets else []
        if arguments.word in case.name and inputs and is_float32(inputs[0]):
            kind, reason = outcome(case, opset)
            names[kind].append(case.name)
            if kind not in ("passed", "refused") or (reason and arguments.refusals):
                print(f"{case.name}: {reason or kind}", flush=True)
    print(f"Of {sum(map(len, names.values()))} tests in ONNX {onnx.__version__}:")
    for kind, meaning in MEANINGS.items():
        print(f"{len(names[kind]):6} {meaning}")
    return 1 if names["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
