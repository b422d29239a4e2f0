"""A problem as the arrays that the kernel reads."""

from __future__ import annotations

import numpy as np

from relucid.bounding.triangular_form import TriangularForm
from relucid.bounding.twins import triangular_twins
from relucid.kernels.explorer import Task
from relucid.search.bisect.curve_tables import tabulated
from relucid.search.context import Context


def task_of(form: TriangularForm, context: Context) -> Task:
    """The goal becomes links from children to their gates, in which a margin is its number and gate k is -1 - k."""
    gates = list(context.problem.goal.post_order())
    numbers = {gate: number for number, gate in enumerate(gates)}
    links = [
        (child, numbers[gate])
        for gate in gates
        for child in [*gate.margins.tolist(), *(-1 - numbers[inner] for inner in gate.gates)]
    ]
    children, parents = np.array(links, dtype=np.intp).T.copy()
    needs_all = np.array([gate.needs_all for gate in gates])
    kinds = tuple(dict.fromkeys(filter(None, form.curves)))
    curve_of = np.array([2 * kinds.index(op) if op else -1 for op in form.curves], dtype=np.intp)
    rows = form.rows.matrix, form.rows.error
    twin_of = np.full(len(curve_of), -1, np.intp)
    if (second := context.judge.network.second_from) is not None:
        twin_of = triangular_twins(form, context.problem.box.outer, second)
    return Task(*rows, form.levels, curve_of, twin_of, tabulated(kinds), (children, parents), needs_all, form.known)
