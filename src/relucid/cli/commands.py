"""Each command: options in, one call of the API, text out."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from typing import Any

import relucid
from relucid.basics.errors import InputError
from relucid.cli import output
from relucid.cli.progress import ProgressBar


def _search_options(options: Namespace) -> dict[str, Any]:
    return {"engine": options.engine, "attack": options.attack, "threads": options.threads}


def _time_left(options: Namespace) -> float | None:
    return None if options.timeout is None else options.timeout - (time.monotonic() - options.started)


def _announce_compiling() -> None:
    print("Compiling the search kernels for this machine. This happens once, and takes some seconds.", file=sys.stderr)


def _network_path(given: list[str]) -> str | None:
    if len(given) > 1:
        raise InputError("a VNN-LIB 1.0 query takes one --network")
    for text in given:
        name, separator, path = text.partition("=")
        has_name = separator and name and not os.path.dirname(name) and not os.path.exists(text)
        return path if has_name else text
    return None


def verify(options: Namespace) -> None:
    run = relucid.verify  # importing it takes time, which the limit includes
    with ProgressBar() as bar:
        result = run(
            _network_path(options.network),
            options.query,
            timeout=_time_left(options),
            on_progress=bar.show_search,
            on_compile=_announce_compiling,
            **_search_options(options),
        )
    print(json.dumps(output.as_json(result)) if options.json else output.as_text(result), flush=True)
    print(result.reason, file=sys.stderr)


def batch(options: Namespace) -> None:
    verdicts: Counter[str] = Counter()

    def on_row(row: "relucid.BatchRow", total: int) -> None:
        verdicts[row.verdict] += 1
        if row.result is None:
            print(f"relucid: row {verdicts.total()}: {row.reason}", file=sys.stderr)
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} rows")

    with ProgressBar() as bar:
        rows = relucid.batch(
            options.instances,
            options.out,
            timeout=options.timeout,
            on_row=on_row,
            on_compile=_announce_compiling,
            **_search_options(options),
        )
    if options.json:
        print(json.dumps({"format_version": output.JSON_VERSION, "rows": [output.row_as_json(row) for row in rows]}))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    print(f"Wrote {len(rows)} row{'s' * (len(rows) > 1)} to {options.out}: {tally}.", file=sys.stderr)


def warmup(options: Namespace) -> None:
    relucid.warmup(_announce_compiling)
    print("The kernels are ready.", file=sys.stderr)
