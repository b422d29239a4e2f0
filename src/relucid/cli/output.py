"""Results as text and as JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import relucid
from relucid.core.text import text_down, text_up

if TYPE_CHECKING:
    from relucid import BatchRow, Bracket, FeatureTable, OutputBounds, Result, Witness

JSON_VERSION = 1
SHARES = ("certified", "attacked", "undecided")


def print_json(fields: object) -> None:
    import json  # most runs print none

    print(json.dumps(fields), flush=True)


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None  # JSON has no infinity


def as_text(answer: Result | Bracket, with_witness: bool = True) -> str:
    """The VNN-LIB standard's form. A bracket has its two ends after the first line."""
    from relucid.formats.assignments import as_lines  # not at the top, so that --help needs no NumPy

    lines: list[str] = [answer.verdict]
    if isinstance(answer, relucid.Bracket):
        lines += [f"lower {answer.lower!r}", f"upper {answer.upper!r}"]
    if answer.witness and with_witness:
        lines += [_table_as_text(answer.witness.table)] if answer.witness.table else as_lines(answer.witness)
    return "\n".join(lines)


def _change(values: Sequence[int | float | str]) -> str:
    first, last = values[0], values[-1]
    if first == last:
        return ""
    return "changed" if isinstance(first, str) or isinstance(last, str) else f"{last - first:+.6g}"


def _table_as_text(named: FeatureTable) -> str:
    """The features, and below them the outputs. Two rows get a column for what changed between them."""
    is_pair, rows = len(named.headings) > 1, []
    for title, part in (("feature", named.features), ("output", named.outputs)):
        rows.append([title, *named.headings, "change" if is_pair else ""])
        rows += ([name, *map(str, values), _change(values)] for name, values in part.items())
    return table(*rows)


def as_planet_text(result: Result, values: Mapping[str, float]) -> str:
    """Planet prints each node's value twice: as its LP found it, and as recomputed. Ours are always recomputed."""
    lines = [result.verdict.upper()]
    if values:
        lines += ["", "Valuation:", *(f"- {name}: {value!r} / {value!r}" for name, value in values.items())]
    return "\n".join(lines)


def _witness_as_json(witness: Witness) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "type": witness.element_type,
        "X": witness.inputs.ravel().tolist(),
        "Y": list(map(finite, witness.outputs.ravel().tolist())),
        "X_shape": witness.inputs.shape,
        "Y_shape": witness.outputs.shape,
    }
    if witness.declared:
        fields["assignments"] = {
            name: {
                "type": each.element_type,
                "shape": each.values.shape,
                "values": list(map(finite, each.values.ravel().tolist())),
            }
            for name, each in witness.declared.items()
        }
    if witness.normalised is not None:
        fields["X_normalised"] = list(map(finite, witness.normalised.ravel().tolist()))
    if named := witness.table:
        outputs = {name: list(map(finite, values)) for name, values in named.outputs.items()}
        fields["table"] = vars(named) | {"outputs": outputs, "changed": named.changed}
    if witness.changes:
        fields["changes"] = witness.changes
    if witness.replays:
        fields["replays"] = witness.replays
    if witness.exact_inputs:
        fields["X_exact"] = list(map(str, witness.exact_inputs))
    return fields


def as_json(answer: Result | Bracket) -> dict[str, Any]:
    ends = {"lower": finite(answer.lower), "upper": finite(answer.upper)} if isinstance(answer, relucid.Bracket) else {}
    return {
        "format_version": JSON_VERSION,
        "verdict": answer.verdict,
        **ends,
        **({} if answer.slack is None else {"slack": answer.slack}),
        "seconds": answer.seconds,
        "witness": answer.witness and _witness_as_json(answer.witness),
        "reason": answer.reason,
        "arithmetic": answer.arithmetic,
        "rests_on_tolerances": answer.rests_on_tolerances,
        "statistics": answer.statistics,
    }


def row_as_json(row: BatchRow) -> dict[str, Any]:
    fields = {"verdict": row.verdict, "reason": row.reason} if row.result is None else as_json(row.result)
    return {"network": row.network, "property": row.property} | fields


def table(*rows: Sequence[str]) -> str:
    """The first column is set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def ranges_as_text(ranges: OutputBounds) -> str:
    rows = []
    for index, (low, high) in enumerate(zip(ranges.lower.tolist(), ranges.upper.tolist(), strict=True)):
        name = ranges.names[index] if ranges.names else f"Y_{index}"
        least, most = ranges.attained_lower[index], ranges.attained_upper[index]
        rows.append([name, text_down(low), text_up(high), f"{least:g}", f"{most:g}"])
    return table(["output", "lower", "upper", "attained lower", "attained upper"], *rows)


def domains_as_text(results: Sequence[OutputBounds]) -> str:
    rows = []
    for each in results:
        has_bounds = bool(each.unstable) or each.verdict == "bounded"
        width = f"{(each.upper - each.lower).mean():.6g}" if has_bounds else each.verdict
        rows.append([each.domain, width, " ".join(map(str, each.unstable)), f"{each.seconds:.3f}"])
    attained = ["(attained)", f"{max((results[0].attained_upper - results[0].attained_lower).mean(), 0):.6g}", "", ""]
    return table(["domain", "mean width", "unstable by layer", "seconds"], *rows, attained)


def ranges_as_json(ranges: OutputBounds) -> dict[str, Any]:
    ends = {
        name: list(map(finite, getattr(ranges, name).tolist()))
        for name in ("lower", "upper", "attained_lower", "attained_upper")
    }
    names = {"names": ranges.names} if ranges.names else {}
    others = {
        name: getattr(ranges, name) for name in ("domain", "verdict", "seconds", "reason", "unstable", "arithmetic")
    }
    return {"format_version": JSON_VERSION, **others, "witness": None, **ends, **names}


def domains_as_json(results: Sequence[OutputBounds]) -> dict[str, Any]:
    """`lower` and `upper` are the best ends that any of the domains gave."""
    lower = [finite(max(ends)) for ends in zip(*(each.lower.tolist() for each in results), strict=True)]
    upper = [finite(min(ends)) for ends in zip(*(each.upper.tolist() for each in results), strict=True)]
    return {
        "format_version": JSON_VERSION,
        "lower": lower,
        "upper": upper,
        "domains": list(map(ranges_as_json, results)),
    }
