"""VNN-LIB 1.0, and what 2.0 shares with it.

Each form is evaluated as its parenthesis closes, so nesting costs no recursion. Runs of plain declarations and bounds
are taken whole.
"""

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, TypeAlias

from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_NESTING
from relucid.formats.files import DECIMAL, parse_number
from relucid.formats.plain_bounds import GAP, RUN_LENGTH, PlainBounds
from relucid.spec.formula import FALSE, ONE, TRUE, Expression, IntegerInputs, Property, all_of, any_of

Item: TypeAlias = str | Expression | Property | list[Any]  # a list is a form that has no value of its own
# For an operator: the type of its arguments, their least number, and the function that gives its value.
Meaning: TypeAlias = tuple[type, int, Callable[[list[Any]], Expression | Property]]

_TOKEN = re.compile(r'\r\n?|\n|;[^\r\n]*|[()]|"[^"\r\n]*"|\|[^|\r\n]*\||[^\s();]+')
_VARIABLE = re.compile(r"[XY]_[0-9]{1,9}", re.IGNORECASE)
_INPUT_NAME = r"X_[0-9]{1,9}+"
_DECLARATIONS = re.compile(rf"(?:\(declare-const ++[XY]_[0-9]{{1,9}}+ ++Real\){GAP}){RUN_LENGTH}")
_IGNORED = frozenset({"set-logic", "set-info", "set-option", "check-sat", "get-model", "exit"})
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "=": operator.eq}
_MOST_DISTINCT = 200  # `distinct` compares every pair


def _subtract(terms: list[Expression]) -> Expression:
    return -terms[0] if len(terms) == 1 else terms[0] - Expression.total(terms[1:])


def _distinct(terms: list[Expression]) -> Property:
    if len(terms) > _MOST_DISTINCT:
        raise InputError(f"'distinct' has more than {_MOST_DISTINCT} arguments")
    return all_of(a != b for a, b in itertools.combinations(terms, 2))


def _chain(relation: Callable[[Any, Any], Property]) -> Callable[[list[Expression]], Property]:
    return lambda terms: relation(*terms) if len(terms) == 2 else all_of(map(relation, terms, terms[1:]))


def _negate(parts: list[Property]) -> Property:
    if len(parts) > 1:
        raise InputError("'not' takes one argument")
    return ~parts[0]


OPERATORS: dict[str, Meaning] = {
    "+": (Expression, 1, Expression.total),
    "-": (Expression, 1, _subtract),
    "*": (Expression, 1, lambda terms: reduce(operator.mul, terms)),
    "/": (Expression, 2, lambda terms: reduce(operator.truediv, terms)),
    "distinct": (Expression, 2, _distinct),
    "and": (Property, 0, all_of),
    "or": (Property, 0, any_of),
    "not": (Property, 1, _negate),
    "=>": (Property, 2, lambda parts: any_of([*(~part for part in parts[:-1]), parts[-1]])),
} | {name: (Expression, 2, _chain(relation)) for name, relation in _RELATIONS.items()}


def head(form: list[Item]) -> str:
    return form[0].lower() if form and isinstance(form[0], str) else "()"


class Reader:
    """Reads one file of VNN-LIB 1.0."""

    tokens = _TOKEN

    def __init__(self) -> None:
        self.operators = OPERATORS
        self.symbols: dict[str, Expression | Property] = {"true": TRUE, "false": FALSE}
        self.assertions: list[Property] = []
        self.plain_bounds: PlainBounds | None = PlainBounds(_INPUT_NAME, self.input_index)
        self._declared: set[str] = set()
        self._integers: set[int] = set()
        self._unusual_until = 0  # the end of the last run that had to be read token by token

    @property
    def declared_inputs(self) -> int:
        return sum(name[0] in "Xx" for name in self._declared)

    def input_index(self, name: str) -> int:
        if name not in self._declared:
            raise InputError(f"{quoted(name)} is not declared")
        return int(name[2:])

    def value(self, item: Item, kind: type, user: str) -> Any:
        """The Expression or the Property, as `kind` asks, that an argument of the operator `user` stands for."""
        if isinstance(item, str):
            if item not in self.symbols:
                if item in self._declared:
                    self.symbols[item] = Expression({(item[0].upper(), int(item[2:])): ONE})
                elif DECIMAL.match(item):
                    self.symbols[item] = Expression({}, parse_number(item))
                else:
                    raise InputError(f"{quoted(item)} is not declared")
            item = self.symbols[item]
        if isinstance(item, list):
            name = item[0] if item and isinstance(item[0], str) else "()"
            raise InputError(f"{quoted(name)} is not a supported operator")
        if not isinstance(item, kind):
            raise InputError(f"'{user}' needs {'comparisons' if kind is Property else 'numeric terms'}")
        return item

    def term(self, form: list[Item]) -> Item:
        """The value of an inner form, or the form itself if it has no operator."""
        name = head(form)
        if name not in self.operators:
            if name == "assert" or name.startswith("declare-"):
                raise InputError(f"a ')' is missing before this {quoted(name)}")
            return form
        kind, least, meaning = self.operators[name]
        if len(form) <= least:
            arguments = "arguments" if least > 1 else "argument"
            raise InputError(f"'{name}' needs at least {least} {arguments}")
        return meaning([self.value(item, kind, name) for item in form[1:]])

    def command(self, form: list[Item]) -> None:
        name = head(form)
        if name == "assert":
            if len(form) != 2:
                raise InputError("'assert' takes one formula")
            self.assertions.append(self.value(form[1], Property, name))
        elif name in ("declare-const", "declare-fun"):
            self.declare([item for item in form[1:] if not (isinstance(item, list) and not item)])
        elif name in ("vnnlib-version", "declare-network"):
            raise InputError(f"{quoted(name)} is VNN-LIB 2.0, where it comes before everything else")
        elif name not in _IGNORED:
            raise InputError(f"{quoted(name)} is not a supported command")

    def declare(self, words: list[Item]) -> None:
        if len(words) != 2 or not isinstance(words[0], str) or not isinstance(words[1], str):
            raise InputError("a declaration reads (declare-const X_0 Real)")
        if not _VARIABLE.fullmatch(words[0]):
            raise InputError(f"{quoted(words[0])} is neither an input X_i nor an output Y_i")
        if words[1].lower() == "int" and words[0][0] in "Xx":
            self._integers.add(int(words[0][2:]))
        elif words[1].lower() != "real":
            raise InputError(f"{words[0]} has the type {quoted(words[1])}; an input is Real or Int, and an output Real")
        self._declared.add(words[0])

    def take_declarations(self, text: str, start: int) -> str:
        """Take in a run of plain declarations, if one begins at `start`, and give its text."""
        run = match[0] if (match := _DECLARATIONS.match(text, start)) else ""
        self._declared.update(run.replace(")", " ").split()[1::3])
        return run

    def _take_run(self, text: str, start: int, open_forms: list[list[Item]]) -> str:
        """Take in a run of plain declarations or bounds, if one begins at `start`, and give its text."""
        if not open_forms and (run := self.take_declarations(text, start)):
            return run
        plain, is_asserted = self.plain_bounds, not open_forms
        is_conjoined = is_asserted or (head(open_forms[-1]) == "and" and len(open_forms) < MAX_NESTING)
        if plain is None or not is_conjoined or start < self._unusual_until:
            return ""
        if not (match := (plain.asserted if is_asserted else plain.in_conjunction).match(text, start)):
            return ""
        if (bounds := plain.read(run := match[0], is_asserted)) is None:
            self._unusual_until = match.end()
            return ""
        (self.assertions if is_asserted else open_forms[-1]).append(bounds)
        return run

    def _tokens(self, text: str, open_forms: list[list[Item]], budget: Budget) -> Iterator[str]:
        """The tokens of a text. A run that is taken whole leaves only one token, with a "\\n" for each line break."""
        position = 0
        while True:
            for match in self.tokens.finditer(text, position):
                token = match[0]
                if token == "(" and (run := self._take_run(text, match.start(), open_forms)):
                    break
                yield "\n" if token[0] == "\r" else token
            else:
                return
            budget.check()
            position = match.start() + len(run)
            if breaks := run.count("\n") + (run.count("\r") - run.count("\r\n") if "\r" in run else 0):
                yield "\n" * breaks

    def read(self, text: str, budget: Budget) -> Property:
        """The conjunction of the assertions."""
        open_forms: list[list[Item]] = []
        line = command_line = 1
        try:
            for token in self._tokens(text, open_forms, budget):
                if token == "(":
                    if not open_forms:
                        command_line = line
                    open_forms.append([])
                    if len(open_forms) > MAX_NESTING:
                        raise InputError(f"nested more than {MAX_NESTING} levels deep")
                elif token[0] == "\n":
                    line += len(token)
                elif token[0] == ";":
                    continue
                elif not open_forms:
                    raise InputError(
                        "this ')' closes nothing" if token == ")" else f"expected '(', not {quoted(token)}"
                    )
                elif token != ")":
                    open_forms[-1].append(token)
                elif len(open_forms) > 1:
                    form = open_forms.pop()
                    open_forms[-1].append(self.term(form))
                    budget.check()
                else:
                    self.command(open_forms.pop())
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        if open_forms:
            raise InputError(f"line {command_line}: this '(' is never closed")
        if not self.assertions:
            raise InputError("it has no assertions")
        return all_of([*self.assertions, *([IntegerInputs(tuple(sorted(self._integers)))] if self._integers else [])])
