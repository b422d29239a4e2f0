"""Boxes held as arrays, against the same questions answered in Fractions."""

import itertools
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node

import relucid
from relucid import X, Y, box
from relucid.core.budget import Budget
from relucid.core.rounding import round_down, round_up
from relucid.spec.box import Box
from relucid.spec.classifier import Neighbourhood
from relucid.spec.ends import Ends
from relucid.spec.formula import TRUE, all_of
from relucid.spec.regions import joined, regions

TENTH, HAIR = Fraction(1, 10), Fraction(1, 10**400)
OFFSETS = [Fraction(0), TENTH, Fraction(0.1), Fraction(1, 255), 1 + HAIR, 1 - HAIR, HAIR, Fraction(10**120, 3)]


@pytest.mark.parametrize("offset", [sign * offset for offset in OFFSETS for sign in (1, -1)], ids=itertools.count())
def test_sums_are_rounded_to_the_floats_next_to_them(offset):
    random, opposite = np.random.default_rng(0), -float(offset)
    scattered = random.normal(size=200) * 10.0 ** random.integers(-40, 40, 200)
    cancelling = [opposite, *np.nextafter(opposite, [-np.inf, np.inf]), opposite / 2, 2 * opposite]
    bases = np.array([*scattered, *cancelling, 0, 5e-324, -5e-324, 1, -1, 2.0**-53, *random.random(50)])
    exact = tuple(Fraction(base) + offset for base in bases.tolist())
    for ends in (Ends.of_sums(bases, offset), Ends.of_fractions(exact)):
        assert ends.exact == exact and ends[3] == exact[3]
        assert ends.down.tolist() == list(map(round_down, exact))
        assert ends.up.tolist() == list(map(round_up, exact))


def test_numbers_between_the_same_floats_are_told_apart():
    numbers = [TENTH, TENTH + HAIR, TENTH - HAIR, Fraction(0.1), Fraction(round_down(TENTH)), Fraction(0)]
    pairs = list(itertools.product(numbers, repeat=2))
    first, second = (Ends.of_fractions(side) for side in zip(*pairs, strict=True))
    assert first.exceeds(second).tolist() == [a > b for a, b in pairs]
    assert first.maximum(second).exact == tuple(map(max, pairs))
    assert first.minimum(second).exact == tuple(map(min, pairs))


def test_a_box_in_a_runtimes_type_has_just_the_values_inside():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    every = np.unique(every[np.isfinite(every)])
    numbers = [Fraction(-(10**6)), Fraction(0), TENTH, TENTH + HAIR, Fraction(1, 2), Fraction(10**5), Fraction(10**6)]
    near = [value for n in numbers for value in every[max(np.searchsorted(every, n) - 2, 0) :][:4].tolist()]
    sides = frozenset(), frozenset({0})
    for (low, high), *open_ends in itertools.product(itertools.combinations(numbers, 2), sides, sides):
        own = Box([low], [high], *open_ends)
        inside = [value for value in near if own.contains(0, Fraction(value))]
        assert [value for value in near if own.contains_floats(np.float16([value]))[0]] == inside
        ends = own.in_type("float16")
        assert (ends and [end.item() for end in ends]) == ([min(inside), max(inside)] if inside else None)


def test_a_pinned_input_takes_the_nearest_value_of_the_type():
    pinned = Box([TENTH, Fraction(0)], [TENTH, TENTH])
    assert [end[0] for end in pinned.in_type("float32")] == [np.float32(0.1)] * 2
    assert pinned.has_inexact_pin("float64") and pinned.free_inputs.tolist() == [1]
    double = Box.cube(1, Fraction(0.1), Fraction(0.1))
    assert double.has_inexact_pin("float32") and not double.has_inexact_pin("float64")


def spelt(lower, upper):
    pairs = enumerate(zip(lower, upper, strict=True))
    return all_of(bound for i, (low, high) in pairs for bound in (X[i] >= low, X[i] <= high))


@pytest.mark.parametrize("upper", [[0.1, 2.0], [1, 2**53 + 1], [TENTH, Decimal("0.3")], np.float32([0.1, 7])])
def test_a_box_has_the_comparisons_that_it_stands_for(upper):
    own, written = box(-1, upper) & (Y[0] >= 1), spelt([-1, -1], upper) & (Y[0] >= 1)
    assert own.parts == written.parts == tuple(own.comparisons())
    assert (~own).parts == (~written).parts


@pytest.mark.parametrize(
    "formula",
    [
        lambda of: of([0, 0], [1, 1]) & of([TENTH, -1], [2, 0.5]),
        lambda of: of([0, 0], [1, 1]) & (X[0] > 0) & (3 * X[1] < 1) & (X[0] < 2),
        lambda of: of([0, 0], [1, 1]) & (X[0] > 1),
        lambda of: of([0], [1]) & (X[1] >= X[0]) & (X[1] <= 3),
        lambda of: (of([0, 0], [1, 1]) | of([2, 0], [3, 0]) | of([1, 1], [0, 0])) & (X[0] + X[1] <= 2.5),
        lambda of: of([0, 0], [1, 1]) & ~of([0.2, 0.2], [0.5, 2]) & (Y[0] >= 0),
    ],
)
def test_regions_are_those_of_the_formula_written_out(formula):
    def described(of):
        found = regions(formula(of), 2, Budget())
        return [
            (each.box.lower, each.box.upper, each.box.open_lower, each.box.open_upper, list(each.rest.comparisons()))
            for each in (*found, joined(found, 2))
        ]

    assert described(box) == described(spelt)


def test_a_neighbourhood_is_clipped_to_its_range_and_keeps_its_centre():
    centre = np.append(np.random.default_rng(0).random(40) * 0.2 + 0.1, [0.1, 0.3, np.float32(0.3)])
    may_change, radius = np.arange(43) % 5 > 0, Fraction(1, 30)
    least, most = TENTH, 3 * TENTH
    around = Neighbourhood(centre, "1", (least, most), may_change, np.zeros((0, 2), int), Fraction(0))
    own, exact = around.region(radius, TRUE).box, list(zip(map(Fraction, centre), may_change, strict=True))
    assert own.lower == tuple(min(c, max(least, c - radius)) if free else c for c, free in exact)
    assert own.upper == tuple(max(c, min(most, c + radius)) if free else c for c, free in exact)
    assert around.reach == round_up(sum(max(c - least, most - c) for c, free in exact if free))


def test_a_large_box_makes_no_fraction_for_each_input(monkeypatch):
    made, new = itertools.count(), Fraction.__new__

    def counted_new(*arguments, **options):
        next(made)
        return new(*arguments, **options)

    size = 3 * 64 * 64
    random = np.random.default_rng(0)
    centre = random.random(size)
    network = relucid.load_network(chain([1, size], dense(random.normal(size=(2, size))), RELU, node("Neg")))
    monkeypatch.setattr(Fraction, "__new__", counted_new)
    around = Neighbourhood(centre, "inf", (Fraction(0), Fraction(1)), centre < 0.9, np.zeros((0, 2), int), Fraction(0))
    own = around.region(Fraction(1, 255), TRUE).box
    assert own.contains_floats(own.in_type("float32")[0])[own.free_inputs].all()
    region = box(centre, np.maximum(centre, 0.5)) & (X[7] <= 2) & (Y[0] >= 1)
    assert relucid.bounds(network, region, "interval").verdict == "bounded"
    assert next(made) < size / 10
