"""A query as a mixed-integer program in CPLEX's LP format. It is feasible if the query is `sat`."""

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.encoding.mixed import MixedEncoding
from relucid.encoding.network import Encoding
from relucid.formats.writers.scalars import name
from relucid.graph.graph import INPUT
from relucid.spec.problem import Problem

_PLAIN_SIZE = 1e4


def as_lp_file(problem: Problem, bounds: Bounds) -> str:
    encoding, sizes = Encoding(bounds, padded=False), bounds.magnitude(INPUT)
    # Solvers drop extreme coefficients, so variables are scaled. An input keeps its name only if it needs no scaling.
    plain = np.flatnonzero((sizes == 0) | ((sizes >= 1 / _PLAIN_SIZE) & (sizes <= _PLAIN_SIZE)))
    program = MixedEncoding(encoding, problem.goal, 0.0, encoding.columns[INPUT][plain]).program
    is_strict = problem.strict.any() or problem.box.open_lower or problem.box.open_upper
    note = "\\ The format has no strict comparisons, so they are loose here.\n" if is_strict else ""
    return note + program.as_lp_file({int(encoding.columns[INPUT][i]): name(INPUT, i) for i in plain.tolist()})
