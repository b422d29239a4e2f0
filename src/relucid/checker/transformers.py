"""The step `TRANSFORMER`: a zonotope that takes each Softmax, normalisation and spelt product as a whole.

It narrows the intervals of a single case. Giving a node just its intervals for a form is always sound, and the nodes
within those operators get no more.
"""

from __future__ import annotations

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.bands import Band, band_of
from relucid.checker.claim import Claim
from relucid.checker.dense_forms import DenseForm, Generators, offsets_of
from relucid.checker.node_rule import Ends
from relucid.checker.products import EnclosedProduct, ProductRule, SpeltProductRule
from relucid.checker.sums import EnclosedAffine
from relucid.checker.whole_rows import WholeNormalisation, WholeSoftmax
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.rounding import lower_or_unknown
from relucid.graph.graph import Graph, Node, product_of
from relucid.graph.input_codes import codes_before, last_box
from relucid.graph.row_operators import NormalisedRows, RowOperators
from relucid.ops import Activation

_GENERATORS_PER_ELEMENT = 4  # at most, so a sum over all of them is so many times as long as `gamma` expects
_BYTES_PER_CODE = 256  # for each code of each unit


def _outside_of_spellings(graph: Graph) -> set[int]:
    """The nodes that the margins need if each product reads only its two factors."""
    needed = {graph.last}
    for node in reversed(graph.nodes):
        if node.id in needed:
            needed.update(node.sources[-2:] if product_of(node) else node.sources)
    return needed


class WholeRowsPass:
    def __init__(self, claim: Claim, case: Cases, gamma: float, budget: Budget) -> None:
        self._claim, self._gamma, self._budget = claim, gamma, budget
        self._enclosure = Enclosure(claim, case, gamma)
        self._generators = Generators(_GENERATORS_PER_ELEMENT * gamma, budget)
        self._rows, self._forms = RowOperators.of(claim.graph), dict[int, DenseForm]()
        self._normalisations: dict[int, WholeNormalisation] = {}  # under the nodes that end them

    def narrow(self) -> None:
        """It stops at the first node that has no finite bounds, or crossed ones."""
        graph, rows, first = self._claim.graph, self._rows, last_box(self._claim.graph.nodes)
        with_forms = {node for node in _outside_of_spellings(graph) if node > first} - rows.inner
        last_uses = rows.last_uses(graph)
        for node in graph.nodes:
            self._budget.check()
            if first not in self._forms and node.id > first and last_uses[first] >= node.id:
                self._forms[first] = self._generators.with_gaps(DenseForm.of_box(self._ends(first)))
            self._enclose(node)
            low, high = self._ends(node.id)
            if not (np.isfinite(high - low).all() and (low <= high).all()):
                return
            if node.id in with_forms:
                self._forms[node.id] = form = self._form(node)
                self._narrow(node.id, self._generators.ends(form))
            self._forms = {each: form for each, form in self._forms.items() if last_uses.get(each, 0) > node.id}

    def _ends(self, node: int) -> Ends:
        low, high = self._enclosure.ends(node)
        return low[0], high[0]

    def _narrow(self, node: int, ends: Ends) -> None:
        self._enclosure.cases.narrow(
            (0, self._claim.spans[node]), lower_or_unknown(ends[0]), -lower_or_unknown(-ends[1])
        )

    def _form_of(self, node: int) -> DenseForm:
        return self._forms[node] if node in self._forms else DenseForm.of_box(self._ends(node))

    def _noise(self, node: Node) -> Floats:
        """Of an affine node that has been enclosed."""
        enclosed = self._enclosure.nodes[node.id]
        assert isinstance(enclosed, EnclosedAffine)
        return enclosed.noise[0]

    def _enclose(self, node: Node) -> None:
        """A variance's terms are far from being at their ends all at once, so its intervals come from its row."""
        self._enclosure.add(node)
        for end, rows in self._rows.normalisations.items():
            if rows.variance.id == node.id:
                source, others = self._form_of(rows.source), self._other_terms(rows)
                self._normalisations[end] = WholeNormalisation(self._generators, rows, source, others)
                self._narrow(node.id, self._normalisations[end].variances)

    def _other_terms(self, rows: NormalisedRows) -> Ends:
        """The range of each variance minus its weight times |x|^2."""
        error = sum(map(self._noise, rows.squares[1:]), np.zeros(rows.squares[0].size))[None] * (1 + self._gamma)
        sources = [
            (-error, error) if each == rows.squares[-1].id else self._enclosure.ends(each)
            for each in rows.variance.sources
        ]
        low, high = self._claim.rules[rows.variance.id].ends_for(sources, self._gamma)
        return low[0] - 2 * self._noise(rows.variance), high[0] + 2 * self._noise(rows.variance)

    def _form(self, node: Node) -> DenseForm:
        generators, rule = self._generators, self._claim.rules[node.id]
        if softmax := self._rows.softmaxes.get(node.id):
            whole = WholeSoftmax(generators, softmax, self._form_of(softmax.source), self._ends(node.id))
            self._narrow(node.id, whole.ends)
            return whole.form()
        if isinstance(rule, ProductRule | SpeltProductRule):
            return generators.with_gaps(self._of_product(node, rule if isinstance(rule, ProductRule) else rule.product))
        if activation := node.op.as_activation:
            return generators.with_gaps(self._of_activation(node, activation))
        form = generators.mapped(
            band_of(self._enclosure, node, True, self._budget), list(map(self._form_of, node.sources))
        )
        return form if node.op.as_affine else generators.with_gaps(form)

    def _of_product(self, node: Node, rule: ProductRule) -> DenseForm:
        factors = list(map(self._form_of, node.sources[-2:]))
        known = self._enclosure.known(node)._replace(kept=np.full((1, rule.kept_count), np.nan))
        if rule.kept_count:
            left, right = map(self._generators.spread, factors)
            rule.keep_thinner_planes(known, left, right, self._budget)
        enclosed = EnclosedProduct(rule.op, known)
        if rows := self._rows.normalisations.get(node.id):
            return self._normalisations.pop(node.id).form(
                self._ends(rows.scale), self._error_of(rows), enclosed.error[0]
            )
        tiles = enclosed.tiles(self._budget)
        return self._generators.mapped(
            Band(tiles, [own.sizes for own in tiles], enclosed.offset, enclosed.noise), factors
        )

    def _error_of(self, rows: NormalisedRows) -> Floats:
        """The sum of the relative errors of the copies between each variance and t. It needs a positive variance."""
        error = np.where(self._ends(rows.variance.id)[0] > 0, 0.0, np.inf)
        for copy in (node for node in rows.roots if node.op.as_affine):
            error = error + self._noise(copy) / np.maximum(self._ends(copy.id)[0] - self._noise(copy), 0)
        return error

    def _of_activation(self, node: Node, op: Activation) -> DenseForm:
        """The operator's own code only suggests the slopes. Any would be sound."""
        low, high = self._enclosure.ends(node.sources[0])
        slopes = curve.chord(low[0], high[0]) if (curve := op.as_curve) else op.parallel_slope(low[0], high[0])
        if codes := codes_before(node, self._claim.nodes):  # the argument has a few values, and each is a case
            first, last = np.ceil(self._ends(codes.id)[0]), np.floor(self._ends(codes.id)[1])
            count = max((last - first).max(), 0) + 1
            self._budget.require(_BYTES_PER_CODE * count * max(node.size, codes.size))
            each = np.minimum(first + np.arange(count)[:, None], last)
            low, high = self._claim.rules[node.sources[0]].ends_for([(each, each)], self._gamma)
            least, most = self._claim.rules[node.id].ends_for([(low, high)], self._gamma)
            self._narrow(node.id, (least.min(axis=0), most.max(axis=0)))
            rise, run = (table[-1] - table[0] for table in (least + most, low + high))
            slopes = np.clip(np.nan_to_num(rise / run), *op.slope_range)
        below, above = offsets_of(self._claim.rules[node.id], (low, high), slopes, self._gamma)
        return self._generators.scaled(self._form_of(node.sources[0]), slopes, (below.min(axis=0), above.max(axis=0)))
