"""A witness as the VNN-LIB standard and VNN-COMP want it."""

from collections.abc import Iterable, Iterator

from relucid.core.result import Assignment, Witness
from relucid.formats.files import PathLike, decimal_text
from relucid.formats.outputs import check_not_an_input, make_folder, write_together


def _values(assignment: Assignment) -> Iterator[str]:
    if assignment.exact:
        return map(decimal_text, assignment.exact)
    values = assignment.values.ravel()
    return map(repr, (values.astype(int) if values.dtype == bool else values).tolist())


def as_lines(witness: Witness) -> Iterator[str]:
    for name, assignment in witness.assignments.items():
        yield f"{name} {assignment.element_type} [{','.join(map(str, assignment.values.shape))}]"
        yield from _values(assignment)


def as_pairs(witness: Witness) -> str:
    """The competition's form for VNN-LIB 1.0."""
    pairs = (
        f"({name}_{i} {text})" for name, each in witness.assignments.items() for i, text in enumerate(_values(each))
    )
    return "(" + "\n ".join(pairs) + ")"


def serialise(witness: Witness, folder: PathLike, inputs: Iterable[object]) -> None:
    """An ONNX TensorProto for each variable. ONNX has no real type, so such values keep the floats that they are in."""
    from onnx import numpy_helper

    files = {
        make_folder(folder) / f"{name}.pb": numpy_helper.from_array(assignment.values, name).SerializeToString()
        for name, assignment in witness.assignments.items()
    }
    inputs = list(inputs)
    for path in files:
        check_not_an_input(path, inputs)
    write_together(files)
