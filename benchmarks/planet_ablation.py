"""What each part of the `planet` engine buys: run instances with one part changed at a time, and the attack off.

python benchmarks/planet_ablation.py INSTANCES.csv [--timeout S]
"""

import argparse
import importlib
from collections import Counter
from functools import partial

import relucid
from relucid.search.planet import Parts, planet

# Refinement alone settles many queries, so the other parts are compared without it.
VARIANTS = {
    "everything": Parts(),
    "no refinement": Parts(refinement=False),
    "nor implied phases": Parts(refinement=False, implied_phases=False),
    "nor the cache": Parts(refinement=False, cache=False),
    "nor inferred clauses": Parts(refinement=False, inferred_clauses=False),
    "nor small conflicts": Parts(refinement=False, conflicts="whole"),
    "elastic filter for the ray": Parts(refinement=False, conflicts="elastic"),
}
COUNTS = ("LPs", "decisions", "conflicts", "cache hits")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances")
    parser.add_argument("--timeout", type=float, default=10)
    arguments = parser.parse_args()
    print(f"| variant | solved | seconds | {' | '.join(COUNTS)} | literals in an LP conflict |\n{'|---' * 8}|")
    for name, parts in VARIANTS.items():
        importlib.import_module("relucid.search.planet").planet = partial(planet, parts=parts)
        rows = relucid.batch(arguments.instances, engine="planet", attack=False, threads=1, timeout=arguments.timeout)
        totals = sum((Counter(row.result.statistics) for row in rows), Counter())
        solved, seconds = sum(row.verdict in ("sat", "unsat") for row in rows), sum(row.seconds for row in rows)
        cells = [name, f"{solved}/{len(rows)}", f"{seconds:.1f}", *(totals[count] for count in COUNTS)]
        cells.append(f"{totals['conflict literals'] / max(totals['LP conflicts'], 1):.1f}")
        print("|", *(f"{cell} |" for cell in cells), flush=True)
