"""Which units a model can lose, and removing those that nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Indices, Mask
from relucid.formats.onnx.values import Constant
from relucid.formats.writers.editing import ModelEditor, set_attributes
from relucid.graph.graph import INPUT
from relucid.reduction.draft import Draft
from relucid.reduction.layers import Place, learnt_terms
from relucid.reduction.methods import Units
from relucid.reduction.tie_rules import RULES, reshape_target
from relucid.reduction.ties import PINNED, Site, Ties

# onnxruntime's quick convolutions take channels in fours. Any other number runs several times slower.
_CHANNEL_STEP = 4


class Group(NamedTuple):
    """Units that lie along the same axes: the neurons, filters or heads of one layer, or of all that add to one sum."""

    units: Indices
    step: int  # the number that stay is a multiple of this
    is_nonlinear: bool


def counts_kept(groups: Sequence[Group], amount: float) -> list[int]:
    """How many units stay in each group, when it is to lose a share of them.

    Groups that shrink in steps round their losses together, so that the share comes out right over all of them.
    """
    steps = np.array([group.step for group in groups], np.intp)
    sizes = np.array([len(group.units) for group in groups], np.intp) // steps  # in steps, as are the losses
    wanted, is_stepped = amount * sizes, steps > 1
    lost = np.where(is_stepped, np.floor(wanted), np.rint(wanted))
    shortfalls = np.where(is_stepped & (lost < sizes - 1), wanted - lost, 0)
    largest_first = np.argsort(shortfalls, kind="stable")[::-1]
    lost[largest_first[: round(shortfalls.sum())]] += 1
    return [int(count) for count in steps * np.maximum(sizes - lost, 1)]


class ChannelMixer(NamedTuple):
    """A layer that mixes its input's channels, so that it can do without any of them."""

    source: int  # the node that it reads, whose elements are [channel, position]
    units: Indices  # of each channel


class ModelUnits:
    """A unit is a set of tied positions, and is known by a number below `count`."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._ties = draft, Ties(draft, RULES)
        self._unit_at = self._ties.units()
        self.count = int(self._unit_at.max()) + 1
        self.readers: dict[Place, ChannelMixer] = {}  # by their places in the draft's graph
        sources = {node.id: node.sources for node in draft.graph.nodes}
        for (node, number), layer in draft.places(draft.graph).items():
            if layer.groups == 1 and layer.axes:
                channels = self._ties.of(layer.node.input[layer.operand])[layer.axes[0]]
                self.readers[node, number] = ChannelMixer(sources[node][number], self._unit_at[channels])
        self.groups = self._groups()

    def _groups(self) -> list[Group]:
        """The groups of units, in the order of the model's nodes."""
        axes_of: list[list[int]] = [[] for _ in range(self.count)]
        for number, axis in enumerate(axis for axes in self._ties.axes.values() for axis in axes):
            for unit in set(self._unit_at[axis].tolist()) - {PINNED}:
                axes_of[unit].append(number)
        members: dict[tuple[int, ...], list[int]] = {}
        for unit in range(PINNED + 1, self.count):
            members.setdefault(tuple(axes_of[unit]), []).append(unit)
        is_nonlinear, is_filtered = (self._among(axes) for axes in (self._ties.nonlinear, self._ties.filtered))

        def group(units: list[int]) -> Group:
            is_stepped = is_filtered[units[0]] and len(units) > _CHANNEL_STEP and len(units) % _CHANNEL_STEP == 0
            return Group(np.array(units), _CHANNEL_STEP if is_stepped else 1, bool(is_nonlinear[units[0]]))

        return [group(units) for units in members.values()]

    def _among(self, axes: Sequence[Indices]) -> Mask:
        found = np.zeros(self.count, bool)
        for axis in axes:
            found[self._unit_at[axis]] = True
        return found

    def read_only_as(self, elements: Mapping[Place, Mask]) -> Mask:
        """The units of which each reader reads none but these elements of its source."""
        found = np.arange(self.count) != PINNED
        for place, reader in self.readers.items():
            found[reader.units[~elements[place].reshape(len(reader.units), -1).min(axis=1)]] = False
        return found

    def idle(self) -> Mask:
        """The units that no weight reads."""
        terms = {(node.id, number): term for node, number, term in learnt_terms(self.draft.graph)}
        unread = {place: ~terms[place].map.reads(np.ones(terms[place].map.shape[0], bool)) for place in self.readers}
        return self.read_only_as(unread)

    def removable(self, units: Mask) -> Mask:
        """As many of these as each group can lose."""
        units = units.copy()
        for group in self.groups:
            own = group.units[units[group.units]]
            units[own[min(len(own) // group.step * group.step, len(group.units) - group.step) :]] = False
        return units

    def kept(self, name: str, gone: Mask) -> list[Mask]:
        """The positions along each axis of a tensor that stay when these units go."""
        return [~gone[self._unit_at[axis]] for axis in self._ties.of(name)]

    def without(self, gone: Mask, is_checked: bool = True) -> Draft:
        """The model without these units. With `is_checked`, it must compute the same, so nothing may read them."""
        return self.with_copies((~gone).astype(np.intp), is_checked)

    def with_copies(self, copies: Indices, is_checked: bool) -> Draft:
        """The model with each unit so many times. Further copies come after all the first ones along an axis."""
        editor, stays = self.draft.editor(), copies[self._unit_at]
        for key, axes in self._ties.axes.items():
            if all((stays[axis] == 1).all() for axis in axes):
                continue
            if isinstance(key, str):
                editor.set_lengths(key, [int(stays[axis].sum()) for axis in axes])
            elif self._ties.sites[key[0]].node.op_type != "Gather":
                whole = self._ties.sites[key[0]].constant(key[1])
                kept = [_positions(stays[axis]) for axis in axes]
                editor.set_constant(*key, whole[np.ix_(*kept)], kept)
        for site in self._ties.sites:
            adjust, values = _ADJUSTMENTS.get(site.node.op_type), self.draft.values
            if adjust is None or not site.is_followed or isinstance(values[site.node.output[0]], Constant):
                continue
            behind = [axis for name in site.node.input for axis in self._ties.lengths_behind.get(name, ())]
            if not all((stays[axis] == 1).all() for axis in (*site.input(0), *site.result, *behind)):
                adjust(editor, site, stays)
        return self.draft.edited(editor, self.draft.graph if is_checked else None)


def _positions(copies: Indices) -> Indices:
    """The old positions that make up an axis, in their new order, if it has each of them so many times."""
    return np.nonzero(copies > np.arange(copies.max(initial=0))[:, None])[1]


def without_idle_units(draft: Draft) -> Draft:
    """Removing some can leave others unread."""
    while (gone := (units := ModelUnits(draft)).removable(units.idle())).any():
        draft = units.without(gone)
    return draft


def with_windows_picked(draft: Draft, choice: Units) -> Draft:
    """A Gather of all its windows after each pool that is to lose single ones, just before the dense layer."""
    if choice == "filters" or not any(node.op.as_maximum for node in draft.graph.nodes):
        return draft
    nodes = {node.id: node for node in draft.graph.nodes}
    editor = None
    readers = ModelUnits(draft).readers
    for place, layer in draft.places(draft.graph).items():
        if layer.is_convolution or layer.axes is None or len(set(units := readers[place].units)) == len(units):
            continue
        before, node = [], readers[place].source
        while node != INPUT and not nodes[node].op.as_coupled:
            if (affine := nodes[node].op.as_affine) and not affine.only_moves:
                break
            before.append(nodes[node].op)
            node = nodes[node].sources[0]
        is_bare = not any(op.as_activation for op in before)
        if PINNED not in units and any(op.as_maximum for op in before) and (is_bare or choice == "windows"):
            editor = editor or draft.editor()
            editor.before(layer.index)
            picks = editor.indices(np.arange(len(units)))
            picked = editor.emit("Gather", layer.node.input[layer.operand], picks, axis=layer.axes[0])
            editor.set_input(layer.index, layer.operand, picked)
    return draft.edited(editor) if editor else draft


# Each of these corrects the settings of a node whose tensors have changed. `stays` counts each position's copies.


def _lengths(site: Site, stays: Indices) -> list[int]:
    return [int(stays[axis].sum()) for axis in site.result]


def _set(editor: ModelEditor, site: Site, name: str, position: int, values: list[int]) -> None:
    """A parameter that is an attribute in older opsets and an input in newer ones."""
    if site.has(position):
        editor.set_constant(site.index, position, np.array(values, site.constant(position).dtype))
    else:
        set_attributes(editor.nodes[site.index], **{name: values})


def _convolution(editor: ModelEditor, site: Site, stays: Indices) -> None:
    if (groups := site.ties.layers[site.index].groups) > 1:
        set_attributes(editor.nodes[site.index], group=int(stays[site.result[1]].reshape(groups, -1)[:, 0].sum()))


def _reshape(editor: ModelEditor, site: Site, stays: Indices) -> None:
    target = reshape_target(site, _lengths(site, stays))
    assert target is not None
    _set(editor, site, "shape", 1, target)
    if 0 in target:
        set_attributes(editor.nodes[site.index], allowzero=None)


def _resize(editor: ModelEditor, site: Site, stays: Indices) -> None:
    if site.has(3) and site.constant(3).size:
        _set(editor, site, "sizes", 3, _lengths(site, stays))


def _split(editor: ModelEditor, site: Site, stays: Indices) -> None:
    sizes = [int(stays[site.ties.of(name)[site.axis(0)]].sum()) for name in site.node.output]
    if site.setting("split", 1) is None and len(set(sizes)) == 1:
        return
    if site.has(1) or site.ties.opset < 13:
        _set(editor, site, "split", 1, sizes)
    else:
        set_attributes(editor.nodes[site.index], num_outputs=None)
        editor.set_input(site.index, 1, editor.integers(sizes))


def _slice(editor: ModelEditor, site: Site, stays: Indices) -> None:
    starts, ends = [], []
    for axis, start, end, _ in site.cuts():
        own = stays[site.input(0)[axis]]
        if not own.all():
            start, end = int(own[:start].sum()), int(own[:end].sum())
        starts.append(start)
        ends.append(end)
    _set(editor, site, "starts", 1, starts)
    _set(editor, site, "ends", 2, ends)


def _gather(editor: ModelEditor, site: Site, stays: Indices) -> None:
    picks, among = site.constant(1), stays[site.input(0)[site.axis(0)]]
    kept = picks[np.ix_(*(_positions(stays[axis]) for axis in site.input(1)))]
    if not among.all():
        kept = (np.cumsum(among) - 1)[kept]
    if not np.array_equal(kept, picks):
        editor.before(site.index)
        editor.set_input(site.index, 1, editor.stands_for(site.node.input[1], editor.indices(np.asarray(kept))))


_ADJUSTMENTS: dict[str, Callable[[ModelEditor, Site, Indices], None]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gather": _gather,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
