"""One random problem, put to every engine and every domain and compared with brute force."""

from fractions import Fraction
from unittest.mock import patch

from models import run
from oracle import random_query

import relucid
from relucid.core.options import DOMAINS, ENGINES
from relucid.search import heuristics

_SECONDS = 60


def _answers(network, formula, seed):
    """Each method's name, whether it must decide, and its result. A good attack would hide an unsound proof."""

    def verify(**options):
        return relucid.verify(
            network, formula, **{"attack": False, "arithmetic": "real", "timeout": _SECONDS, **options}
        )

    for engine in ENGINES:
        yield engine, True, verify(engine=engine)
    if seed % 3 == 0:
        yield "auto with the attack", True, verify(attack=True)
    else:  # problems this small would otherwise go straight to the LP
        with patch.multiple(heuristics, SMALL_LP_ENTRIES=0, MOST_PATIENCE=1e9 * (seed % 3 - 1)):
            yield "branch in batches", True, verify(engine="branch")
    for domain in DOMAINS:
        options = {"splits": 3 * (seed % 4 == 0), "keep": 1 + seed % 5, "optimise": seed % 2 == 1}
        yield f"the {domain} domain", False, verify(domain=domain, **options)


def compare(seed):
    """The true verdict, and a line for each method that is at odds with it."""
    tiny, build = random_query(seed)
    truth, model, faults, is_witness = tiny.verdict(build), tiny.onnx(), [], {}
    formula = build(relucid.X, relucid.Y, relucid.all_of, relucid.any_of, Fraction)

    def holds(point, element_type):
        if tiny.verdict(build, at=point) != "sat":
            return False
        if element_type != "float32":
            return True
        y = run(model, [point])[0].tolist()
        return build(list(map(Fraction, point)), list(map(Fraction, y)), all, any, Fraction)

    for name, must_decide, result in _answers(relucid.load_network(model), formula, seed):
        if result.verdict != truth and (must_decide or result.verdict != "unknown"):
            faults.append(f"{name} says {result.verdict}: {result.reason}")
        if witness := result.witness:
            key = tuple(witness.exact_inputs or witness.inputs.ravel().tolist()), witness.element_type
            if key not in is_witness:
                is_witness[key] = holds(*key)
            if not is_witness[key]:
                faults.append(f"{name} gives a false witness")
    return truth, faults
