"""A query as a mixed-integer program in CPLEX's LP format. It is feasible if the query is `sat`."""

from relucid.domains.backsub import Bounds
from relucid.encoding.mixed import MixedEncoding
from relucid.encoding.network import Encoding
from relucid.model.graph import INPUT
from relucid.model.problem import Problem
from relucid.writers.scalars import name


def as_lp_file(problem: Problem, bounds: Bounds) -> str:
    encoding = Encoding(bounds, padded=False)
    program = MixedEncoding(encoding, problem.goal, 0.0, scaled=False).program
    is_strict = problem.strict.any() or problem.box.open_lower or problem.box.open_upper
    note = "\\ The format has no strict comparisons, so they are loose here.\n" if is_strict else ""
    return note + program.as_lp_file(
        {column: name(INPUT, i) for i, column in enumerate(encoding.columns[INPUT].tolist())}
    )
