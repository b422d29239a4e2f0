"""Time writing and checking certificates against plain solving, on the rows of a suite that are `unsat`.

    taskset -c 0 python benchmarks/time_certificates.py INSTANCES.csv [--match REGEX] [--engine NAME] [--timeout S]

All runs in one process and on one core. Times are CPU seconds, with reading the files and without start-up.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import relucid
from relucid.checker.rules import Checker
from relucid.formats.instances import read_instances


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def measure(query, path, **options):
    """None if it is not `unsat`. `own check` is the part of `certify` in which the writer runs the checker."""
    result, solve = timed(relucid.verify, *query, threads=1, **options)
    if result.verdict != "unsat":
        return None
    row, unproved = Counter(rows=1, solve=solve), Checker.unproved

    def timed_unproved(*arguments):
        failed, seconds = timed(list, unproved(*arguments))
        row["own check"] += seconds
        return failed

    Checker.unproved = timed_unproved
    result, row["certify"] = timed(relucid.verify, *query, threads=1, certificate=path, **options | {"timeout": 120})
    Checker.unproved = unproved
    if result.verdict == "unsat":
        checked, row["check"] = timed(relucid.check, path, *query)
        row.update(held=checked.holds, MB=path.stat().st_size / 1e6, mended=result.statistics.get("mended leaves", 0))
    return row


def described(row):
    return ", ".join(f"{name} {value:.4g}" for name, value in row.items() if name != "rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances")
    parser.add_argument("--match", default="", help="only rows whose 'network property' matches")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--timeout", type=float, default=10, help="for plain solving")
    arguments, total = parser.parse_args(), Counter()
    relucid.warmup()
    with tempfile.TemporaryDirectory() as folder:
        for each in read_instances(arguments.instances):
            if re.search(arguments.match, name := f"{each.network} {each.property}"):
                query = each.folder / each.network if each.network else None, each.folder / each.property
                for _ in range(1 if total else 2):  # the first run pays for imports
                    row = measure(query, Path(folder, "proof"), engine=arguments.engine, timeout=arguments.timeout)
                if row:
                    print(f"{name}: {described(row)}", flush=True)
                    total.update(row)
    print(f"{total['held']} of {total['rows']} unsat rows certified and checked: {described(total)}")
    if solve := total["solve"]:
        writing, own = total["certify"] / solve - 1, total["own check"] / solve
        print(f"Writing adds {writing:.0%} to solving, or {writing - own:.0%} without its own check.", end=" ")
        print(f"Checking takes {total['check'] / solve:.2f} times as long as solving.")
