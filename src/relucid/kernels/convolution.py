"""A stencil applied to some elements of its source, for some elements of its target, with no entry listed.

Dead units, and all that lies outside a patch, are simply left out and cost nothing. Values are [row, column], with a
row for each element that is given and a whole number of lanes (see `lanes.py`) as columns.

Rows come in *tiles*: tile k is the rows from `starts[k]` up to `starts[k + 1]`, and is a problem of its own. Within a
tile, no element may occur twice.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.stencil import Stencil
from relucid.kernels import lanes
from relucid.kernels.cache import kernel, routine
from relucid.kernels.lanes import add, load, multiply_add, splat_at, store, zeros_for

_RUN = 96  # terms that are summed in registers: their rows stay in the first cache, and short sums round less
_CACHE_LINE = 64


def aligned(rows: int, columns: int, dtype: np.dtype) -> Array:
    """An empty table. Lanes that straddle cache lines take twice as long to load."""
    memory = np.empty(rows * columns + _CACHE_LINE, dtype)
    skip = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[skip : skip + rows * columns].reshape(rows, columns)


def _is_depthwise(stencil: Stencil) -> bool:
    groups, _, taps, channels = stencil.weights.shape
    return groups > 1 and channels == 1 and taps <= _RUN


def roundings(stencil: Stencil) -> int:
    """The most roundings that any one term goes through in `convolve`, with that of its weight."""
    terms = math.prod(stencil.weights.shape[2:])
    return min(terms, _RUN) + terms // _RUN + 3


@routine
def _site_and_channel(element: int, positions: int, groups: int, channels: int) -> tuple[Any, Any]:
    channel = np.uint32(element) // np.uint32(positions)
    position = element - np.intp(channel) * positions
    if groups == 1:
        return position, np.intp(channel)
    group = np.intp(channel if channels == 1 else np.uint32(channel) // np.uint32(channels))
    return position * groups + group, np.intp(channel) - group * channels


@routine
def _sort_by_site(
    elements: Array, first: int, last: int, positions: int, groups: int, channels: int, spans: Array, work: Array
) -> int:
    """A counting sort of one tile's rows that touches only their own sites. It returns how many those are.

    `spans` is [site, 2], and is zero before. It gets each site's range in the sorted rows, which go to `work[0]`, with
    their channels in `work[1]`. The sites go to `work[2]`.
    """
    count = 0
    for row in range(first, last):
        site, channel = _site_and_channel(elements[row], positions, groups, channels)
        work[3, row - first], work[4, row - first] = site, channel
        if spans[site, 1] == 0:
            work[2, count] = site
            count += 1
        spans[site, 1] += 1
    start = 0
    for number in range(count):
        site = work[2, number]
        size = spans[site, 1]
        spans[site, 0] = spans[site, 1] = start
        start += size
    for row in range(first, last):
        site = work[3, row - first]
        place = spans[site, 1]
        work[0, place], work[1, place] = row, work[4, row - first]
        spans[site, 1] = place + 1
    return count


@routine
def _sum_run(
    weights: Array, terms: Array, run: tuple[int, int], values: Array, filters: Array, count: int, sums: Array,
    first_sum: int, step: int, strip: int,
) -> None:  # fmt: skip
    """Add a run of terms to the sums of one site, two at a time, which is what 16 vector registers hold.

    `terms[0]` has rows of `values`, and `terms[1]` places in a filter. `filters` has where each sum's filter begins.
    """
    begin, end = run
    done = 0
    while done + 1 < count:
        filter_a, filter_b = np.intp(filters[done]), np.intp(filters[done + 1])
        row_a = (first_sum + done) * step + strip
        a = b = zeros_for(values)
        for term in range(begin, end):
            x, place = load(values, terms[0, np.uintp(term)] + strip), terms[1, np.uintp(term)]
            a = multiply_add(splat_at(weights, filter_a + place), x, a)
            b = multiply_add(splat_at(weights, filter_b + place), x, b)
        if begin:
            a, b = add(a, load(sums, row_a)), add(b, load(sums, row_a + step))
        store(sums, row_a, a)
        store(sums, row_a + step, b)
        done += 2
    if done < count:
        filter_a, row_a, a = np.intp(filters[done]), (first_sum + done) * step + strip, zeros_for(values)
        for term in range(begin, end):
            x = load(values, terms[0, np.uintp(term)] + strip)
            a = multiply_add(splat_at(weights, filter_a + terms[1, np.uintp(term)]), x, a)
        store(sums, row_a, add(a, load(sums, row_a)) if begin else a)


@kernel
def _convolve(
    weights: Array, reads: Array, source_positions: int,
    source_starts: Array, sources: Array, values: Array,
    target_starts: Array, targets: Array, sums: Array,
    spans: Array, work: Array, terms: Array, filters: Array,
) -> None:  # fmt: skip
    groups, target_channels, taps, channels = weights.shape
    step = values.shape[1] * values.itemsize // lanes.BYTES  # lanes in a row
    for tile in range(len(source_starts) - 1):
        first, last = source_starts[tile], source_starts[tile + 1]
        sites = _sort_by_site(sources, first, last, source_positions, groups, channels, spans, work)
        row, end = target_starts[tile], target_starts[tile + 1]
        while row < end:
            channel = np.intp(np.uint32(targets[row]) // np.uint32(len(reads)))
            position, group = targets[row] - channel * len(reads), channel // target_channels if groups > 1 else 0
            filters[0], count = channel * taps * channels, 1
            while row + count < end and count < target_channels:  # the rows that follow at the same site
                channel = np.intp(np.uint32(targets[row + count]) // np.uint32(len(reads)))
                is_in_group = group * target_channels <= channel < (group + 1) * target_channels
                if targets[row + count] - channel * len(reads) != position or not is_in_group:
                    break
                filters[count] = channel * taps * channels
                count += 1
            length = 0
            for tap in range(taps):
                if reads[np.uintp(position), tap] >= 0:
                    site = np.uintp(reads[np.uintp(position), tap] * groups + group)
                    for place in range(np.uintp(spans[site, 0]), np.uintp(spans[site, 1])):
                        terms[0, np.uintp(length)] = work[0, place] * step
                        terms[1, np.uintp(length)] = work[1, place] + tap * channels
                        length += 1
            for strip in range(step):
                for begin in range(0, max(length, 1), _RUN):
                    run = begin, min(begin + _RUN, length)
                    _sum_run(weights, terms, run, values, filters, count, sums, row, step, strip)
            row += count
        for number in range(sites):
            spans[work[2, number], 0] = spans[work[2, number], 1] = 0


@kernel
def _convolve_depthwise(
    weights: Array, reads: Array, source_positions: int,
    source_starts: Array, sources: Array, values: Array,
    target_starts: Array, targets: Array, sums: Array, rows: Array,
) -> None:  # fmt: skip
    """Each site of the source is one element, so no sorting pays. `rows` has a number for each, and starts at -1."""
    _, target_channels, taps, _ = weights.shape
    step = values.shape[1] * values.itemsize // lanes.BYTES
    for tile in range(len(source_starts) - 1):
        first = source_starts[tile]
        for row in range(first, source_starts[tile + 1]):
            rows[np.uintp(sources[np.uintp(row)])] = row
        for row in range(target_starts[tile], target_starts[tile + 1]):
            channel = np.intp(np.uint32(targets[row]) // np.uint32(len(reads)))
            position = np.uintp(targets[row] - channel * len(reads))
            start = (channel if target_channels == 1 else channel // target_channels) * source_positions
            for strip in range(step):
                total = zeros_for(values)
                for tap in range(taps):
                    read = reads[position, tap]
                    source = rows[np.uintp(start + max(read, 0))]
                    if (read >= 0) & (source >= first):
                        weight = splat_at(weights, channel * taps + tap)
                        total = multiply_add(weight, load(values, source * step + strip), total)
                store(sums, row * step + strip, total)


def convolve(
    stencil: Stencil, source_starts: Indices, sources: Array, values: Array, target_starts: Indices, targets: Array
) -> Array:
    """The rows of the elements `targets`, given `values` as the rows of the elements `sources`; others count as zero.

    Elements are int32, and `values` is C-ordered and of the weights' type. It is quickest when a tile's targets of one
    site follow each other.
    """
    _, target_channels, taps, channels = stencil.weights.shape
    sums = aligned(len(targets), values.shape[1], values.dtype)
    arguments = stencil.weights, stencil.reads, len(stencil.feeds), source_starts, sources, values
    if _is_depthwise(stencil):
        _convolve_depthwise(*arguments, target_starts, targets, sums, np.full(stencil.source_sites, -1, np.int32))
        return sums
    spans = np.zeros((stencil.source_sites, 2), np.int32)
    work = np.empty((5, min(len(sources), stencil.source_sites * channels)), np.int32)
    terms, filters = np.empty((2, taps * channels), np.int32), np.empty(target_channels, np.intp)
    _convolve(*arguments, target_starts, targets, sums, spans, work, terms, filters)
    return sums


@kernel
def _list_reached(
    feeds: Array, groups: int, starts: Array, sources: Array, wanted_starts: Array, wanted: Array,
    source_marks: Array, target_marks: Array, target_starts: Array, targets: Array,
) -> None:  # fmt: skip
    count = 0
    for tile in range(len(starts) - 1):
        for row in range(starts[tile], starts[tile + 1]):
            position = np.uint32(sources[np.uintp(row)]) % np.uint32(len(feeds))
            if source_marks[position] > tile:
                continue
            source_marks[position] = tile + 1
            for tap in range(feeds.shape[1]):
                fed = feeds[position, tap]
                if fed >= 0 and target_marks[fed] <= tile:
                    target_marks[fed] = tile + 1
                    for place in range(wanted_starts[fed * groups], wanted_starts[(fed + 1) * groups]):
                        targets[np.uintp(count)] = wanted[np.uintp(place)]
                        count += 1
        target_starts[tile + 1] = count


def by_site(stencil: Stencil, targets: Indices) -> tuple[Indices, Array]:
    """Some elements of the target, sorted by site: where each site's elements begin, and the elements as int32."""
    sites = stencil.sites_of_targets(targets)
    starts = np.append(0, np.cumsum(np.bincount(sites, minlength=stencil.target_sites)))
    return starts, targets[np.argsort(sites, kind="stable")].astype(np.int32)


def reached(stencil: Stencil, starts: Indices, sources: Array, wanted: tuple[Indices, Array]) -> tuple[Indices, Array]:
    """For each tile, the `wanted` elements (from `by_site`) at the positions that it feeds, as starts and elements."""
    groups, target_channels, taps, _ = stencil.weights.shape
    room = min((len(starts) - 1) * len(wanted[1]), len(sources) * taps * groups * target_channels)
    target_starts, targets = np.zeros(len(starts), np.intp), np.empty(room, np.int32)
    marks = np.zeros(len(stencil.feeds), np.int32), np.zeros(len(stencil.reads), np.int32)
    _list_reached(stencil.feeds, groups, starts, sources, *wanted, *marks, target_starts, targets)
    return target_starts, targets[: target_starts[-1]]
