"""A short cut through the runs of plain bounds, such as `(<= X_0 0.5)`, that make up most of a large VNN-LIB file.

It never reports an error. A run that holds anything unusual is left to the general reader.
"""

import re
from collections.abc import Callable

import numpy as np

from relucid.core.errors import InputError
from relucid.spec.bound_table import BoundTable
from relucid.spec.formula import ListedBounds

GAP = r"[ \t\r\n]*+"
RUN_LENGTH = "{2,20000}+"  # the time limit is looked at between runs
# These are too short to pass any limit on numbers.
_SHORT_DECIMAL = re.compile(r"[+-]?[0-9]{1,100}+(?:\.[0-9]{0,200}+)?(?:[eE][+-]?[0-9]{1,2})?")


class PlainBounds(dict[str, int]):
    """The row in `table` of each bound, by its text. Disjuncts repeat most of their bounds, which are then read once.

    `names` is a pattern for the inputs' names. `index_of` numbers one, or raises InputError.
    """

    def __init__(self, names: str, index_of: Callable[[str], int]) -> None:
        bound = rf"\([<>]= ++{names} ++[-+0-9][-+.0-9eE]*+ *+\)"
        self.in_conjunction = re.compile(rf"(?:{bound}{GAP}){RUN_LENGTH}")
        self.asserted = re.compile(rf"(?:\(assert{GAP}{bound}{GAP}\){GAP}){RUN_LENGTH}")
        self._table, self._index_of = BoundTable(), index_of
        self._places: dict[str, int] = {}

    def read(self, run: str, is_asserted: bool) -> ListedBounds | None:
        """The bounds in a match of `asserted` or of `in_conjunction`, or None if one is unusual."""
        texts = run.split(")")[: -1 : 2 if is_asserted else 1]
        try:
            return ListedBounds(self._table, np.fromiter(map(self.__getitem__, texts), np.int32, len(texts)))
        except InputError:
            return None

    def __missing__(self, text: str) -> int:
        relation, _, operands = text.partition("=")
        name, number = operands.lstrip().rsplit(None, 1)
        table, side = self._table, 2 * self._index_of(name) + (relation[-1] == "<")
        if (place := self._places.get(number)) is None:
            if not _SHORT_DECIMAL.fullmatch(number):
                raise InputError("not a short decimal")
            place = self._places[number] = len(table.decimals)
            table.decimals.append(number)
        row = self[text] = len(table.listed_sides)
        table.listed_sides.append(side)
        table.listed_places.append(place)
        return row
