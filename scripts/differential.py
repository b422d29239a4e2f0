"""Put seeded random problems to every engine and every domain, and compare the answers with the truth.

For piecewise-linear networks that is brute force. For the other kinds it is a planted violation.

Each seed's outcome is added to a CSV file, so the same command goes on where it stopped. The exit code is 1 if any
seed in the range has a disagreement. It needs the `test` extra.
"""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import relucid
from relucid.formats.journal import Journal
from relucid.parallel.pool import ProcessPool

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import differential
import differential_curves


def outcome(kind: str | None, seed: int) -> tuple[int, str, str]:
    try:
        if kind in differential_curves.KINDS:
            truth, faults = differential_curves.compare(seed, kind)
        else:
            truth, faults = differential.compare(seed, is_respelt=kind == "spellings")
    except Exception as error:
        return seed, "failed", " ".join(repr(error).split())
    return seed, truth, "; ".join(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    kinds = parser.add_mutually_exclusive_group()
    meanings = {kind: blocks.__doc__ for kind, blocks in differential_curves.KINDS.items()}
    meanings["spellings"] = "Piecewise-linear networks, written with loops, scatters and the like."
    for kind, meaning in meanings.items():
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=meaning)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--out", type=Path, required=True, help="one file for each kind of network")
    arguments = parser.parse_args()

    seeds = range(arguments.first, arguments.stop)
    journal = Journal(arguments.out, ("seed", "truth", "disagreements"), "a differential run", "give another --out")
    rows = journal.read(lambda cells: (int(cells["seed"]), cells["truth"], cells["disagreements"]))
    journal.rewrite(rows)
    left = sorted(set(seeds) - {seed for seed, _, _ in rows})
    relucid.warmup()
    with ProcessPool(arguments.processes, relucid.warmup) as pool:
        for row in pool.map(partial(outcome, arguments.kind), left):
            journal.append(row)
            rows.append(row)
            if len(rows) % 100 == 0:
                print(f"{len(rows)} done, {sum(bool(each[2]) for each in rows)} disagree", file=sys.stderr)

    rows = [row for row in rows if row[0] in seeds]
    wrong, truths = [row for row in rows if row[2]], Counter(truth for _, truth, _ in rows)
    for seed, truth, faults in wrong:
        print(f"seed {seed} ({truth}): {faults}")
    print(f"{len(rows)} problems, {truths['sat']} sat and {truths['unsat']} unsat; {len(wrong)} with a disagreement")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
