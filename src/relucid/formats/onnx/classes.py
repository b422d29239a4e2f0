"""The names that a classifier's file gives its classes."""

import onnx


def class_names(model: onnx.ModelProto) -> tuple[int | str, ...] | None:
    """In the order of the model's scores, or None if the file names no classes."""
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return tuple(attribute.ints) or tuple(name.decode(errors="replace") for name in attribute.strings)
    return None
