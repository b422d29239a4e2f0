"""`batch`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from pathlib import Path

import relucid
from relucid.cli import expectations, output
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import AddCommand, add_search_options, say, search_options
from relucid.core.summaries import tally


def declare(add: AddCommand) -> None:
    parser = add(batch, "verify every row of a VNN-COMP instances.csv, with one start-up for all")
    parser.add_argument("instances", metavar="INSTANCES.csv", help="rows of network,property,timeout")
    parser.add_argument("--out", required=True, metavar="RESULTS.csv", help="the file to write")
    add_search_options(parser, "seconds for each row, in place of the file's own limits")
    expectations.add_expectations(parser)


def batch(options: Namespace) -> None:
    from relucid.formats.instances import models_of

    expectations.begin(options, options.instances)
    verdicts: Counter[str] = Counter()

    def on_row(row: relucid.BatchRow, total: int) -> None:
        verdicts[row.verdict] += 1
        if row.result is None:
            say(f"relucid: row {verdicts.total()}: {row.reason}")
        if row.traceback and options.traceback:
            say(row.traceback.rstrip())
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} rows")

    with ProgressBar("the first row") as bar:
        rows = relucid.batch(options.instances, options.out, on_row=on_row, **search_options(options))
    folder = Path(options.instances).parent
    files = (each for row in rows for each in (models_of(row.network, folder), folder / row.property))
    names = (f"row {number}: {row.network} {row.property}" for number, row in enumerate(rows, 1))
    expectations.judge(options, list(zip(names, rows, strict=True)), files)
    if options.json:
        output.print_json({"format_version": output.JSON_VERSION, "rows": [output.row_as_json(row) for row in rows]})
    for line in tally((row.verdict, row.reason) for row in rows if row.result is not None):
        say(line)
    if resumed := sum(row.is_resumed for row in rows):
        say(f"Took over {resumed} of {len(rows)} rows from a run that was cut short.")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    noun = "rows" if len(rows) > 1 else "row"
    say(f"Wrote {len(rows)} {noun} to {options.out}: {counts}.")
