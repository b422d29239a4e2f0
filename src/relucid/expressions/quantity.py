"""Arrays of numbers that depend on variables, and conditions on them. Both only record what was written."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from relucid.core.arrays import Array, Indices, Shape
from relucid.core.errors import InputError
from relucid.formats.onnx.values import Constant, Tensor, checked_size
from relucid.graph.network import Network
from relucid.spec.box import Box

Rule: TypeAlias = Callable[..., Tensor]  # given a `TensorBuilder` and a value for each operand, it adds nodes

_serials = itertools.count()


class Recorded(NDArrayOperatorsMixin):
    """An array whose operators and NumPy functions are looked up in a table, which `functions.py` fills."""

    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single number has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    @cached_property
    def positions(self) -> Indices:
        """The place of each element in row-major order."""
        return np.arange(self.size).reshape(self.shape)

    def picked(self, positions: Indices) -> Any:
        """The elements at these places, in the shape of `positions`."""
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(part, Recorded) for part in (key if isinstance(key, tuple) else (key,))):
            raise InputError("an index cannot depend on the variables; choose with np.where")
        return self.picked(np.asarray(self.positions[key]))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InputError("an expression cannot be changed in place; make a new one with np.stack or np.where")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            raise InputError(f"np.{ufunc.__name__}.{method} does not take expressions")
        if "out" in options and options["out"][0] is operands[0] and isinstance(operands[0], Recorded):
            del options["out"]  # `a += b` binds the name to a new expression
        if options:
            raise InputError(f"np.{ufunc.__name__} cannot write an expression into an array, and takes no options")
        return self._applied(ufunc, operands, {})

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return self._applied(function, operands, options)

    def _applied(self, function: Any, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        if function not in self.functions:
            raise InputError(f"{function.__name__} does not take expressions; docs/expressions.md lists what does")
        try:
            return self.functions[function](*operands, **options)
        except InputError:
            raise
        except (TypeError, ValueError) as error:  # an option that it lacks, or shapes that do not fit
            raise InputError(f"{function.__name__} cannot take these expressions: {error}") from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """An array of objects, so that `np.array([a, b])` is a vector of expressions."""
        if dtype is not None and np.dtype(dtype) != object:
            self.__float__()
        cells = np.empty(self.size, object)
        for position in range(self.size):
            cells[position] = self.picked(np.array(position)) if self.shape else self
        return cells.reshape(self.shape)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an expression is neither true nor false. Combine comparisons with &, | and ~, write a <= x <= b as"
            " (a <= x) & (x <= b), and use np.where, np.maximum and np.minimum for if, max and min"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("an expression has no single value; use NumPy's functions on it, not those of math")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}>"

    def reshape(self, *shape: Any) -> Any:
        return self.picked(self.positions.reshape(*shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    flatten = ravel

    @property
    def T(self) -> Any:
        return self.picked(self.positions.T)


class Quantity(Recorded):
    """An array of real numbers that depend on variables. It takes arithmetic, indexing and NumPy's functions.

    `relucid.variables` makes the first ones. A comparison gives a `Condition`.
    """

    def __init__(self, shape: Shape, rule: Rule | None = None, operands: Sequence[Quantity | Constant] = ()) -> None:
        checked_size(shape)
        self.shape, self.rule, self.operands = shape, rule, tuple(operands)
        self.serial = next(_serials)  # so each comes after its operands
        self.largest_of: Quantity | None = None  # if it is the maximum over that quantity's last axis

    def picked(self, positions: Indices) -> Any:
        if not positions.size:
            return np.zeros(positions.shape)
        return Quantity(positions.shape, lambda _, x: Tensor(x.node, np.asarray(x.index.take(positions))), [self])

    def given_to(self, network: Network, arguments: Sequence[Any]) -> Quantity:
        """For `Network.__call__`: the outputs on some arguments, of which this is a part."""
        called: Quantity = self.functions[Network](network, arguments)
        return called

    def __getattr__(self, name: str) -> Callable[[], Any]:
        """For `np.sin` of an array of objects, NumPy calls the `sin` of each."""
        if name.startswith("_") or not isinstance(function := getattr(np, name, None), np.ufunc):
            raise AttributeError(f"an expression has no attribute {name!r}")
        return partial(function, self)

    def sum(self, *axes: Any, **options: Any) -> Any:
        return np.sum(self, *axes, **options)

    def mean(self, *axes: Any, **options: Any) -> Any:
        return np.mean(self, *axes, **options)

    def max(self, *axes: Any, **options: Any) -> Any:
        return np.max(self, *axes, **options)

    def min(self, *axes: Any, **options: Any) -> Any:
        return np.min(self, *axes, **options)

    def dot(self, other: Any) -> Any:
        return np.dot(self, other)

    def clip(self, *limits: Any, **named: Any) -> Any:
        return np.clip(self, *limits, **named)


class Unknowns(Quantity):
    """The variables of one call of `relucid.variables`. `integers` are places in row-major order."""

    def __init__(self, shape: Shape, box: Box, names: tuple[str, ...] | None, integers: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.box, self.names, self.integers = box, names, integers

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in (self.names or ()):
            raise InputError(f"no variable is named {key!r}")
        return self.picked(np.array((self.names or ()).index(key)))


def ancestry(quantities: Iterable[Quantity]) -> list[Quantity]:
    """These quantities and all that they are made of, each after its operands."""
    found, waiting = dict[int, Quantity](), list(quantities)
    while waiting:
        quantity = waiting.pop()
        if quantity.serial not in found:
            found[quantity.serial] = quantity
            waiting += (operand for operand in quantity.operands if isinstance(operand, Quantity))
    return [found[serial] for serial in sorted(found)]


@dataclass(frozen=True, eq=False, slots=True)
class AtMostZero:
    """One element of `gap` is at most zero, or below it if `strict`."""

    gap: Quantity
    position: int
    strict: bool


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Combined:
    """All of `parts` hold, or any does. With `is_negated`, the opposite of that."""

    needs_all: bool
    parts: tuple[Statement, ...]
    is_negated: bool = False


Statement: TypeAlias = AtMostZero | Combined


class Condition(Recorded):
    """An array of truths that depend on variables. Combine them with `&`, `|`, `~`, `all` and `any`."""

    def __init__(self, statements: Array, truth: Quantity | Constant) -> None:
        self.shape = statements.shape
        self.statements = statements  # a `Statement` for each element
        self.truth = truth  # 1 where it holds and 0 elsewhere, for `np.where` and arithmetic

    def picked(self, positions: Indices) -> Any:
        if not positions.size:
            return np.zeros(positions.shape, bool)
        assert isinstance(self.truth, Quantity)
        return Condition(self.statements.take(positions.ravel()).reshape(positions.shape), self.truth.picked(positions))

    def all(self, *axes: Any, **options: Any) -> Any:
        return np.all(self, *axes, **options)

    def any(self, *axes: Any, **options: Any) -> Any:
        return np.any(self, *axes, **options)
