"""Time writing and checking certificates against plain solving, on the rows of some suites that are `unsat`.

    taskset -c 0 python benchmarks/time_certificates.py INSTANCES.csv ... [--match REGEX] [--timeout S] [--each-row]

All runs in one process and on one core. Times are CPU seconds, with reading the files and without start-up.
It prints a table with a line for each suite. A row without a certificate is named, and its times are left out.
"""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import relucid
from relucid.checker.rules import Checker
from relucid.formats.instances import read_instances

TIMES_LONGER = 8  # than for plain solving, is the time limit with a certificate
COLUMNS = (
    "suite",
    "certified and checked",
    "solving",
    "solving and writing",
    "checking",
    "writing adds",
    "without its own check",
    "checking over solving",
    "MB",
    "mended leaves",
)


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def measure(query, path, **options):
    """None if it is not `unsat`. `own check` is the part of `certify` in which the writer runs the checker."""
    result, solve = timed(relucid.verify, *query, threads=1, **options)
    if result.verdict not in ("sat", "unsat"):
        print(f"{query[1]}: left out, since plain solving gives {result.verdict}", file=sys.stderr)
    if result.verdict != "unsat":
        return None
    row, unproved = Counter(rows=1, solve=solve), Checker.unproved

    def timed_unproved(*arguments):
        failed, seconds = timed(list, unproved(*arguments))
        row["own check"] += seconds
        return failed

    Checker.unproved = timed_unproved
    longer = options | {"timeout": TIMES_LONGER * options["timeout"]}
    result, row["certify"] = timed(relucid.verify, *query, threads=1, certificate=path, **longer)
    Checker.unproved = unproved
    if result.verdict != "unsat":
        print(f"{query[1]}: no certificate: {result.reason}", file=sys.stderr)
        return Counter(rows=1)
    checked, row["check"] = timed(relucid.check, path, *query, threads=1)
    row.update(held=checked.holds, MB=path.stat().st_size / 1e6, mended=result.statistics.get("mended leaves", 0))
    return row


def line_of(name, total):
    solve, certify, check = (total[each] for each in ("solve", "certify", "check"))
    cells = [name, f"{total['held']}/{total['rows']}", f"{solve:.2f}", f"{certify:.2f}", f"{check:.2f}"]
    if solve:
        adds, own = certify / solve - 1, total["own check"] / solve
        cells += [f"{adds:.0%}", f"{adds - own:.0%}", f"{check / solve:.2f}", f"{total['MB']:.2f}", total["mended"]]
    return f"| {' | '.join(map(str, cells))} |"


def measure_suite(instances, path, arguments):
    total, options = Counter(), {"engine": arguments.engine, "timeout": arguments.timeout}
    for each in read_instances(instances):
        if re.search(arguments.match, name := f"{each.network} {each.property}"):
            query = each.folder / each.network if each.network else None, each.folder / each.property
            if not total:  # the first row would pay for imports, so it has a short trial
                relucid.verify(*query, threads=1, certificate=path, **options | {"timeout": 1})
            if row := measure(query, path, **options):
                total.update(row)
                if arguments.each_row:
                    print(line_of(name, row), flush=True)
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", nargs="+")
    parser.add_argument("--match", default="", help="only rows whose 'network property' matches")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--timeout", type=float, default=10, help="for plain solving")
    parser.add_argument("--each-row", action="store_true", help="print a line for each row too")
    arguments = parser.parse_args()
    relucid.warmup()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as folder:
        for instances in arguments.instances:
            total = measure_suite(instances, Path(folder, "proof"), arguments)
            print(line_of(Path(instances).resolve().parent.name, total), flush=True)
