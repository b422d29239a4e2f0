"""Runs of plain declarations and bounds mean just what they mean when they are read token by token."""

import random
from fractions import Fraction

import pytest

from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.formats.vnnlib import Reader
from relucid.formats.vnnlib2 import TensorReader
from relucid.spec.formula import Junction, ListedBounds, leaves
from relucid.spec.regions import regions

LOWS = ["-1", "-0.1", "-0.10", "-0.1000000000000000000000001", "-0.0", "-2.5e-3", "-1e-300", "(- 0.5)", "0.1"]
HIGHS = ["0.1", "0.1000000000000000000000001", "+3.", "1E2", "0.5", "0.30000001192092896", ".5"]
FAULTS = ["1e999", "1.2.3", "-", "X_7", "1 2", "0.5))"]


def random_query(seed, version):
    draw = random.Random(seed)
    name = ("X_{}" if version == 1 else "X[0, {}]").format
    output, gap = "Y_0" if version == 1 else "Y[0]", draw.choice(["\n", "\r\n", "\r", " ", "", "\n\n\t"])

    def bounds():
        sides = [(index, relation) for index in range(3) for relation in (">=", "<=")]
        sides = draw.sample(sides, draw.choice([6, 6, 6, 5])) + draw.sample(sides, draw.randrange(3))
        for index, relation in sides:
            number = draw.choice(FAULTS if draw.random() < 0.01 else LOWS if relation == ">=" else HIGHS)
            relation = relation[0] if draw.random() < 0.05 else relation
            yield f"({relation} {name(7 if draw.random() < 0.005 else index)} {number})"

    if version == 1:
        lines = [f"(declare-const {each} Real)" for each in ("X_0", "X_1", "X_2", "Y_0")]
    else:
        lines = ["(declare-network f (declare-input X float32 [1,3]) (declare-output Y float32 [1]))"]
    if seed % 3:
        lines += [f"(assert {bound})" for bound in bounds()]
    if seed % 3 != 1:
        joint = draw.choice(["and", "and", "and", "or"])
        lines += ["(assert (or", *(f"({joint} {gap.join(bounds())} (<= {output} {k}))" for k in range(2)), "))"]
    if seed % 5 == 0:
        negated = f"(and (<= {name(0)} 0.05) (>= {name(1)} 0.02))"
        lines.insert(4 if version == 1 else 1, f"(assert (=> {negated} (<= {output} 3)))")
    lines.insert(draw.randrange(len(lines)), "; (assert (<= X_0 -9))\n")
    return gap.join([*lines, f"(assert (>= {output} {draw.choice(['0', '0', '0', 'Z'])}))"])


def spelt(formula):
    return (formula.needs_all, list(map(spelt, formula.parts))) if isinstance(formula, Junction) else formula


def meaning(reader, text):
    try:
        formula = reader.read(text, Budget())
        boxes = [(each.box, spelt(each.rest)) for each in regions(formula, 3, Budget())]
    except InputError as error:
        return str(error)
    return spelt(formula), [
        (box.lower, box.upper, box.open_lower, box.open_upper, [end.tolist() for end in (*box.outer, *box.inner)], rest)
        for box, rest in boxes
    ]


@pytest.mark.parametrize(("version", "kind"), [(1, Reader), (2, TensorReader)])
def test_formulas_regions_and_messages_are_those_of_the_general_reader(version, kind):
    class TokenByToken(kind):
        def _take_run(self, *_):
            return ""

    messages = 0
    for seed in range(150):
        text = random_query(seed, version)
        expected = meaning(TokenByToken(), text)
        assert meaning(kind(), text) == expected, text
        messages += isinstance(expected, str)
    assert 20 < messages < 110


def test_a_large_box_stays_in_arrays():
    lines = [f"(declare-const X_{i} Real)" for i in range(12_000)]
    lines += [f"(assert (>= X_{i} {i}.1))\n(assert (<= X_{i} {i}.3))" for i in range(12_000)]
    formula = Reader().read("\n".join(lines), Budget())
    assert [type(leaf) for leaf in leaves(formula)] == [ListedBounds] * 2
    (region,) = regions(formula, 12_000, Budget())
    assert (region.box.low[11_999], region.box.high[0]) == (Fraction("11999.1"), Fraction("0.3"))
