"""VNN-LIB 2.0, which declares networks with named tensors where 1.0 has loose scalars."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import Any

from relucid.core.arrays import FLOAT_TYPES
from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_DEGREE, MAX_NETWORKS, MAX_TENSOR_SIZE
from relucid.formats.files import PathLike, read_text, reading
from relucid.formats.plain_bounds import PlainBounds
from relucid.formats.vnnlib import OPERATORS, Item, Reader, head
from relucid.spec.assertion_rounding import SLACK, Computed, Operation, is_of_type, loosened
from relucid.spec.formula import ONE, Expression, Property, Variable, as_whole_file
from relucid.spec.specification import Declared, DeclaredNetwork, Specification

_START = re.compile(r"(?:\s|;[^\r\n]*+)*+\(\s*+(?:vnnlib-version|declare-network)", re.IGNORECASE)
# A list in brackets is one token if it is on one line with no comment, and is put together from several otherwise.
_TOKEN = re.compile(r'\r\n?|\n|;[^\r\n]*|[()]|"(?:[^"\\\r\n]|\\.)*+"?|\[[^][();\r\n]*+\]|[][]|[^][\s();]+')
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,199}")
_INTEGERS = re.compile(r"\[\s*+(?:[0-9]{1,12}+(?:\s*+,\s*+(?=[0-9])|\s++|(?=\]))){0,64}+\]")
_ESCAPES = {"n": "\n", "t": "\t"}
_TYPES = ("real", *FLOAT_TYPES, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_KINDS = {"declare-input": "input", "declare-hidden": "hidden", "declare-output": "output"}
_RELATIONS = ("equal-to", "isomorphic-to")
_COMPARISONS = ("<=", "<", ">=", ">", "=", "==", "!=", "distinct")
_ARITHMETIC = {"+": "+", "-": "+", "*": "*", "/": "/"}  # each with the one whose error it has


def _as_operand(part: Expression) -> int | Expression | Fraction:
    if isinstance(part, Computed):
        return part.number
    return part if part.terms else part.constant


def _keeps_its_sign(sides: list[Expression], rounded: list[Operation]) -> bool:
    """Whether the sum or difference of two variables is compared with zero, which rounding does not change."""
    name, operands, _ = rounded[0]
    is_of_two = (
        name == "+"
        and len(operands) == 2
        and all(isinstance(each, Expression) and len(each.terms) == 1 for each in operands)
    )
    others = [side for side in sides if not isinstance(side, Computed)]
    return is_of_two and len(rounded) == 1 and not any(side.terms or side.constant for side in others)


def _integers(text: str) -> tuple[int, ...]:
    if not _INTEGERS.fullmatch(text):
        raise InputError(f"expected whole numbers from 0 in brackets, such as [1,5], not {quoted(text)}")
    return tuple(map(int, text[1:-1].replace(",", " ").split()))


def _with_whole_brackets(form: list[Item]) -> list[Item]:
    items: list[Item] = []
    pieces: list[str] = []
    for item in form:
        if isinstance(item, str) and (pieces or item == "["):
            pieces.append(item)
            if item == "]":
                items.append(" ".join(pieces))
                pieces = []
        elif pieces:
            break
        else:
            items.append(item)
    if pieces:
        raise InputError("a '[' is never closed")
    return items


class TensorReader(Reader):
    """Reads one file of VNN-LIB 2.0."""

    tokens = _TOKEN

    def __init__(self) -> None:
        super().__init__()
        self.operators = OPERATORS | {
            "==": OPERATORS["="],
            "!=": OPERATORS["distinct"],
            "*": (Expression, 1, lambda terms: reduce(self.multiply, terms)),
        }
        self.plain_bounds = None  # until the inputs have names
        self.networks: dict[str, DeclaredNetwork] = {}
        self.tensors: dict[str, Declared] = {}
        self.counts = {"X": 0, "Y": 0}
        self.products: list[tuple[Expression, Expression]] = []
        self._known_products: dict[frozenset[object], Variable] = {}
        self._degrees: dict[Variable, int] = {}
        self.operations: list[Operation] = []  # on floats
        self.has_slack = False
        self._float_types: dict[Variable, str] = {}  # of the variables that have been named and have one

    def multiply(self, left: Expression, right: Expression) -> Expression:
        """A product of variables becomes one more output."""
        if not (left.terms and right.terms):
            return left * right
        key = frozenset((frozenset(each.terms.items()), each.constant) for each in (left, right))
        if key not in self._known_products:
            self._known_products[key] = variable = "Y", self.counts["Y"] + len(self.products)
            self._degrees[variable] = sum(max(self._degrees.get(v, 1) for v in each.terms) for each in (left, right))
            if self._degrees[variable] > MAX_DEGREE:
                raise InputError(f"a polynomial has a degree over {MAX_DEGREE}")
            self.products.append((left, right))
        return Expression({self._known_products[key]: ONE})

    def element(self, name: str, brackets: str) -> Expression:
        tensor, indices, position = self.tensors[name], _integers(brackets), 0
        if len(indices) != len(tensor.shape) or any(i >= n for i, n in zip(indices, tensor.shape, strict=True)):
            spelt = quoted(name + brackets if indices else name)
            raise InputError(f"{spelt} is no element of {name}, whose shape is {list(tensor.shape)}")
        for index, length in zip(indices, tensor.shape, strict=True):
            position = position * length + index
        variable = tensor.side, tensor.start + position
        if tensor.element_type in FLOAT_TYPES:
            self._float_types[variable] = tensor.element_type
        return Expression({variable: ONE})

    def input_index(self, name: str) -> int:
        tensor, bracket, indices = name.partition("[")
        ((_, index),) = self.element(tensor, bracket + indices).terms
        return index

    def take_declarations(self, text: str, start: int) -> str:
        return ""

    def value(self, item: Item, kind: type, user: str) -> Any:
        is_scalar = isinstance(item, str) and item in self.tensors
        return super().value(self.element(str(item), "[]") if is_scalar else item, kind, user)

    def term(self, form: list[Item]) -> Item:
        form = _with_whole_brackets(form)
        if head(form) in _KINDS:
            return form
        items: list[Item] = []
        for item in form:
            if not (isinstance(item, str) and item[0] == "["):
                items.append(item)
            elif not (items and isinstance(name := items[-1], str)):
                raise InputError(f"{quoted(item)} follows no variable; indices go in one pair of brackets")
            elif name not in self.tensors:
                raise InputError(f"{quoted(name)} is not declared")
            else:
                items[-1] = self.element(name, item)
        name = head(items)
        if name in _COMPARISONS:
            items[1:] = self._with_slack([self.value(item, Expression, name) for item in items[1:]])
        result = super().term(items)
        if name in _ARITHMETIC and isinstance(result, Expression):
            return self._noted(name, [self.value(item, Expression, name) for item in items[1:]], result)
        return result

    def _noted(self, name: str, parts: list[Expression], result: Expression) -> Expression:
        """The result of an operation, which is listed if it may round. Integers are exact."""
        operands = tuple(map(_as_operand, parts))
        types = [self.operations[each].element_type for each in operands if isinstance(each, int)]
        named = (variable for each in operands if isinstance(each, Expression) for variable in each.terms)
        types += [self._float_types[variable] for variable in named if variable in self._float_types]
        if not (types or any(part.terms for part in parts)):
            types = self._types_that_round([*parts, result])
        if not types:
            return result
        if len(parts) == 1:
            return Computed(result, parts[0].number) if isinstance(parts[0], Computed) else result
        if name == "/":  # the standard has none, and here a divisor is rounded just once
            operands = operands[0], *(part.constant for part in parts[1:])
        self.operations.append(Operation(_ARITHMETIC[name], operands, min(types)))
        return Computed(result, len(self.operations) - 1)

    def _types_that_round(self, constants: list[Expression]) -> list[str]:
        """The declared float types in which an operation may round, given its constant operands and its result."""
        declared = {tensor.element_type for tensor in self.tensors.values()}.intersection(FLOAT_TYPES)
        numbers = [each.constant for each in constants]
        return [each for each in declared if len(numbers) > 3 or not all(is_of_type(n, each) for n in numbers)]

    def _with_slack(self, sides: list[Expression]) -> list[Expression]:
        """The sides of a comparison. If one is rounded, so are the constants."""
        rounded = [self.operations[side.number] for side in sides if isinstance(side, Computed)]
        if not rounded or _keeps_its_sign(sides, rounded):
            return sides
        self.has_slack, loose = True, []
        for side in sides:
            if isinstance(side, Computed) and len(rounded) == 1:
                side = side + Expression({(SLACK, side.number): ONE})
            elif isinstance(side, Computed) or not side.terms:  # as an operand, it must not overflow
                self.operations.append(Operation("+", (_as_operand(side),), min(each.element_type for each in rounded)))
                side = side + Expression({(SLACK, len(self.operations) - 1): ONE})
            loose.append(side)
        return loose

    def command(self, form: list[Item]) -> None:
        name = head(form)
        if name == "vnnlib-version":
            version = "".join(item if isinstance(item, str) else "()" for item in form[1:])
            if not re.fullmatch(r"<?2\.[0-9]+>?", version):
                raise InputError(f"the version is {quoted(version)}; 2.0 is supported, and 1.0, which states none")
        elif name == "declare-network":
            if self.assertions:
                raise InputError("networks are declared before the assertions")
            self.declare_network(form[1:])
            inputs = "|".join(name for name, tensor in self.tensors.items() if tensor.side == "X")
            self.plain_bounds = PlainBounds(rf"(?:{inputs})\[[0-9, ]*+\]", self.input_index)
        elif name.startswith("declare-"):
            raise InputError(f"{quoted(name)} is out of place: VNN-LIB 2.0 declares tensors within 'declare-network'")
        else:
            super().command(form)

    def new_name(self, item: Item) -> str:
        if not (isinstance(item, str) and _NAME.fullmatch(item)):
            raise InputError("a name is a letter and then up to 199 letters, digits and underscores")
        if item in self.tensors or item in self.symbols:
            raise InputError(f"{quoted(item)} is declared twice")
        return item

    def declare_network(self, items: list[Item]) -> None:
        name, parts = self.new_name(items[0] if items else []), items[1:]
        if name in self.networks:
            raise InputError(f"the network {quoted(name)} is declared twice")
        if len(self.networks) == MAX_NETWORKS:
            raise InputError(f"more than {MAX_NETWORKS} networks are declared")
        forms = [part for part in parts if isinstance(part, list) and head(part) in (*_KINDS, *_RELATIONS)]
        relations = [form for form in forms if head(form) in _RELATIONS]
        if len(forms) < len(parts) or len(relations) > 1:
            raise InputError(f"a network holds {', '.join(_KINDS)}, and at most one of {' and '.join(_RELATIONS)}")
        network = DeclaredNetwork(name, tuple(self.declare_tensor(form) for form in forms if head(form) in _KINDS))
        if not (network.of_kind("input") and network.of_kind("output")):
            raise InputError(f"the network {quoted(name)} needs an input and an output")
        self.networks[name] = self.related(network, relations[0]) if relations else network

    def declare_tensor(self, form: list[Item]) -> Declared:
        kind, words = _KINDS[head(form)], [item if isinstance(item, str) else "()" for item in form[1:]]
        onnx_name = ""
        if kind == "input" and words[3:] == ["initialized"]:
            kind = words.pop()
        elif kind == "hidden" and len(words) == 4 and re.fullmatch(r'".+"', words[3]):
            onnx_name = re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), words.pop()[1:-1])
        if len(words) != 3 or (kind == "hidden" and not onnx_name):
            example = ' "name in the model"' if kind == "hidden" else ""
            raise InputError(f"a declaration reads ({head(form)} NAME float32 [1,5]{example})")
        name, element_type, shape = self.new_name(words[0]), words[1].lower(), _integers(words[2])
        if element_type not in _TYPES:
            raise InputError(f"{name} has the type {quoted(words[1])}, which is none of {', '.join(_TYPES)}")
        first_type = next((tensor.element_type for tensor in self.tensors.values()), element_type)
        if (element_type == "real") != (first_type == "real"):
            raise InputError(f"{name} is {element_type}, but a query is either all real or has the models' own types")
        side = "X" if kind == "input" else "Y"
        self.tensors[name] = Declared(name, kind, element_type, shape, self.counts[side], onnx_name)
        self.counts[side] += math.prod(shape)
        if not all(shape) or self.counts[side] > MAX_TENSOR_SIZE:
            raise InputError(f"{name} is empty, or takes the query over the limit of {MAX_TENSOR_SIZE} elements")
        return self.tensors[name]

    def related(self, network: DeclaredNetwork, form: list[Item]) -> DeclaredNetwork:
        """`isomorphic-to` is only a hint: units are matched by what they compute."""
        other = self.networks.get(form[1]) if len(form) == 2 and isinstance(form[1], str) else None
        if other is None:
            raise InputError(f"'{head(form)}' needs the name of an earlier network")
        is_equal = head(form) == "equal-to"

        def ports(each: DeclaredNetwork) -> list[object]:
            inputs_first = (*each.of_kind("input", "initialized"), *each.of_kind("output"))
            return [(port.kind, port.shape, is_equal and port.element_type) for port in inputs_first]

        if ports(network) != ports(other):
            raise InputError(f"{network.name} is {head(form)} {other.name}, but declares other inputs or outputs")
        return DeclaredNetwork(network.name, network.tensors, (other.equal_to or other.name) if is_equal else None)


def read_vnnlib(path: PathLike, budget: Budget) -> Property | Specification:
    """A file of either version."""
    with reading(path):
        text = read_text(path)
        if not _START.match(text):
            scalars = Reader()
            return as_whole_file(scalars.read(text, budget), scalars.declared_inputs)
        reader = TensorReader()
        formula = reader.read(text, budget)
        if not reader.networks:
            raise InputError("it declares no network")
        whole = Specification(tuple(reader.networks.values()), formula, tuple(reader.products))
        if reader.has_slack:
            operations = tuple(reader.operations)
            whole = replace(
                whole, formula=loosened(formula, None), with_slack=formula, operations=operations, text=text
            )
        return whole.with_shared_inputs()
