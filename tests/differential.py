"""One random problem, put to every engine and every domain and compared with brute force."""

from fractions import Fraction
from functools import cache
from unittest.mock import patch

from models import run
from oracle import random_query
from spellings import SPELLINGS

import relucid
from relucid.core.options import DOMAINS, ENGINES
from relucid.search import heuristics

_SECONDS = 60


def _answers(network, formula, seed):
    """Each method's name, whether it must decide, and its result. A good attack would hide an unsound proof."""

    def verify(attack=False, **options):
        return relucid.verify(network, formula, attack=attack, arithmetic="real", timeout=_SECONDS, **options)

    for engine in ENGINES:
        yield engine, True, verify(engine=engine)
    if seed % 3 == 0:
        yield "auto with the attack", True, verify(attack=True)
    else:
        # Problems this small would otherwise go straight to the LP. With no patience, the units are tightened at once.
        patience = 0.0 if seed % 3 == 1 else 1e9
        with patch.multiple(heuristics, SMALL_LP_ENTRIES=0, MOST_PATIENCE=patience):
            yield "branch in batches", True, verify(engine="branch")
    options = {"splits": 3 if seed % 4 == 0 else 0, "keep": 1 + seed % 5, "optimise": seed % 2 == 1}
    for domain in DOMAINS:
        yield f"the {domain} domain", False, verify(domain=domain, **options)


def compare(seed, is_respelt=False):
    """The true verdict, and a line for each method that is at odds with it."""
    tiny, build = random_query(seed)
    truth, model = tiny.verdict(build), tiny.onnx(SPELLINGS[seed % len(SPELLINGS)] if is_respelt else None)
    formula = build(relucid.X, relucid.Y, relucid.all_of, relucid.any_of, Fraction)

    @cache  # several methods often give the same point
    def is_witness(point, element_type):
        """Whether the property holds at the point over the reals, and for a float32 point in onnxruntime too."""
        if tiny.verdict(build, at=point) != "sat":
            return False
        if element_type != "float32":
            return True
        outputs = run(model, [point])[0].tolist()
        return build(list(map(Fraction, point)), list(map(Fraction, outputs)), all, any, Fraction)

    faults = []
    for name, must_decide, result in _answers(relucid.load_network(model), formula, seed):
        allowed = {truth} if must_decide else {truth, "unknown"} - {"sat"}  # a domain only ever proves
        if result.verdict not in allowed:
            faults.append(f"{name} says {result.verdict}: {result.reason}")
        if witness := result.witness:
            point = tuple(witness.exact_inputs or witness.inputs.ravel().tolist())
            if not is_witness(point, witness.element_type):
                faults.append(f"{name} gives a false witness")
    return truth, faults
