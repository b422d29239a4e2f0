"""A short cut through the runs of plain bounds, such as `(<= X_0 0.5)`, that make up most of a large VNN-LIB file.

It never reports an error. A run that holds anything unusual is left to the general reader.
"""

import re
from collections.abc import Callable
from itertools import filterfalse

import numpy as np

from relucid.core.errors import InputError
from relucid.spec.bound_table import BoundTable
from relucid.spec.formula import ListedBounds

GAP = r"[ \t\r\n]*+"
RUN_LENGTH = "{2,20000}+"  # the time limit is looked at between runs
# These are too short to pass any limit on numbers.
_SHORT_DECIMAL = re.compile(r"[+-]?[0-9]{1,100}+(?:\.[0-9]{0,200}+)?(?:[eE][+-]?[0-9]{1,2})?")


class PlainBounds:
    """Reads runs into a table. Disjuncts repeat most of their bounds, and a text that is known is not read again.

    `names` is a pattern for the inputs' names. `index_of` numbers one, or raises InputError.
    """

    def __init__(self, names: str, index_of: Callable[[str], int]) -> None:
        bound = rf"\([<>]= ++{names} ++[-+0-9][-+.0-9eE]*+ *+\)"
        self.in_conjunction = re.compile(rf"(?:{bound}{GAP}){RUN_LENGTH}")
        self.asserted = re.compile(rf"(?:\(assert{GAP}{bound}{GAP}\){GAP}){RUN_LENGTH}")
        self._parts = re.compile(rf"([<>])= ++({names}) ++([^ )]++)")
        self._table, self._index_of = BoundTable(), index_of
        self._rows: dict[str, int] = {}  # by the bound's text

    def read(self, run: str, is_asserted: bool) -> ListedBounds | None:
        """The bounds in a match of `asserted` or of `in_conjunction`, or None if one is unusual."""
        if self._table.is_in_use:  # a negation has spelt out some of its rows
            self._table, self._rows = BoundTable(), {}
        if is_asserted:
            rows = self._added(run)
            return ListedBounds(self._table, np.arange(rows.start, rows.stop)) if rows else None
        texts = run.split(")")[:-1]
        if new := list(filterfalse(self._rows.__contains__, texts)):
            if not (rows := self._added(")".join(new))):
                return None
            self._rows.update(zip(new, rows, strict=True))
        return ListedBounds(self._table, np.fromiter(map(self._rows.__getitem__, texts), np.int32, len(texts)))

    def _added(self, text: str) -> range | None:
        """The new rows for the bounds in a text, or None if one is unusual."""
        bounds, table = self._parts.findall(text), self._table
        numbers = [number for _, _, number in bounds]
        try:
            sides = [2 * self._index_of(name) + (relation == "<") for relation, name, _ in bounds]
        except InputError:
            return None
        if not all(map(_SHORT_DECIMAL.fullmatch, numbers)):
            return None
        table.listed_sides += sides
        table.decimals += numbers
        return range(len(table.decimals) - len(numbers), len(table.decimals))
