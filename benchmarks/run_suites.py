"""Time relucid and its peers, in turn, on VNN-COMP suites: a process for each row, start-up included.

    taskset -c 0 python benchmarks/run_suites.py SUITES --out DIR [--peer 'NAME=COMMAND']...

It writes runs.csv, table.md and cactus.png. Runs that runs.csv already holds are not repeated.
The exit status is 1 if verdicts disagree.

A command is split into words, and no shell sees it. In each word, {network}, {property}, {timeout} and {results} are
filled in; a word with {network} is left out for a .rlv row. The verdict is a line that is `sat` or `unsat`, `violated`
or `holds`, in the file {results} or else on stdout.
"""

import argparse
import csv
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relucid.core.errors import InputError
from relucid.formats.files import read_text, reading
from relucid.formats.instances import models_of, read_instances
from relucid.formats.journal import Journal
from relucid.formats.outputs import make_folder, write_whole
from relucid.formats.results import as_text

OURS = "relucid"
COMMAND = "relucid verify {property} --network={network} --timeout {timeout}"
FORMAT_VERSION = 1
GRACE_SECONDS = 2  # past the limit, before a command is killed
VERDICT = re.compile(r"^\s*(sat|unsat|violated|holds|unknown|timed-out|timeout)\s*$", re.MULTILINE | re.IGNORECASE)
SYNONYMS = {"violated": "sat", "holds": "unsat", "timeout": "timed-out"}
DECIDED = {"sat", "unsat"}
COLUMNS = "suite", "network", "property", "tool", "command", "timeout", "verdict", "seconds", "megabytes"


class Run(NamedTuple):
    verdict: str
    seconds: float
    megabytes: float  # the peak of its largest process


class Row(NamedTuple):
    suite: str
    instance: object
    timeout: float
    answer: str  # from answers.csv, or empty

    def key(self, tool, command):
        names = self.suite, self.instance.network, self.instance.property, tool, command
        return *map(as_text, names), f"{self.timeout:g}"

    def __str__(self):
        return f"{self.suite} {self.instance.network} {self.instance.property}"


def known_answers(folder):
    if not (path := folder / "answers.csv").exists():
        return {}
    with reading(path):
        rows = csv.DictReader(io.StringIO(read_text(path), newline=None))
        return {(cells.get("network"), cells.get("property")): cells for cells in rows}


def chosen_rows(options):
    files = [path for top in options.suites for path in sorted(Path(top).rglob("instances.csv"))]
    for path in dict.fromkeys(file.resolve() for file in files):
        answers = known_answers(path.parent)
        for each in read_instances(path):
            cells = answers.get((each.network, each.property), {})
            row = Row(path.parent.name, each, options.timeout or each.timeout or 60, cells.get("answer", ""))
            is_wanted = all(re.fullmatch(value, cells.get(column) or "") for column, value in options.where)
            if is_wanted and options.match.search(str(row)):
                yield row


def filled_in(template, row, results):
    networks = models_of(row.instance.network, row.instance.folder)
    networks = [f"{name}={path}" for name, path in networks.items()] if isinstance(networks, dict) else [networks]
    values = {
        "property": row.instance.folder / row.instance.property,
        "timeout": f"{row.timeout:g}",
        "results": results,
    }
    return [
        re.sub(r"\{(\w+)\}", lambda name, own=values | {"network": network}: str(own.get(name[1], name[0])), word)
        for word in shlex.split(template)
        for network in (filter(None, networks) if "{network}" in word else [None])
    ]


def measure(template, row):
    def kill():
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    with tempfile.TemporaryDirectory() as folder, open(printed := Path(folder, "stdout"), "wb") as stdout:
        command, started = filled_in(template, row, results := Path(folder, "results")), time.perf_counter()
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=quiet, stdout=stdout, stderr=quiet, start_new_session=True) as child:
            killer = threading.Timer(row.timeout + GRACE_SECONDS, kill)
            killer.start()
            try:
                usage, seconds = os.wait4(child.pid, 0)[2], time.perf_counter() - started
            finally:
                killer.cancel()
                kill()  # whatever it left behind would slow the next run
        found = VERDICT.search((results if results.exists() else printed).read_text(errors="replace"))
    verdict = "timed-out" if seconds > row.timeout else found[1].lower() if found else "error"
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(SYNONYMS.get(verdict, verdict), round(seconds, 3), round(megabytes))


def run_all(rows, tools, path):
    """For each row, each tool's run."""

    def parse(cells):
        if int(cells["format_version"]) != FORMAT_VERSION:
            raise InputError(f"its format does not have version {FORMAT_VERSION}")
        run = Run(cells["verdict"], float(cells["seconds"]), int(cells["megabytes"]))
        return tuple(cells[name] for name in COLUMNS[: -len(run)]), run

    journal = Journal(path, (*COLUMNS, "format_version"), "a benchmark", "choose another --out")
    done = dict(journal.read(parse))
    journal.rewrite((*key, *run, FORMAT_VERSION) for key, run in done.items())
    for row in rows:
        for tool, command in tools.items():
            if (key := row.key(tool, command)) not in done:
                done[key] = run = measure(command, row)
                journal.append((*key, *run, FORMAT_VERSION))
                print(f"{tool:12} {run.verdict:9} {run.seconds:7.2f} s {run.megabytes:5} MB  {row}", flush=True)
    return {row: {tool: done[row.key(tool, command)] for tool, command in tools.items()} for row in rows}


def disagreement(row, runs):
    verdicts = {tool: run.verdict for tool, run in runs.items()} | {"answers.csv": row.answer}
    decided = {name: verdict for name, verdict in verdicts.items() if verdict in DECIDED}
    return ", ".join(f"{name} {verdict}" for name, verdict in decided.items()) * (len(set(decided.values())) > 1)


def solved(row, run):
    return run.verdict in DECIDED and (row.answer not in DECIDED or run.verdict == row.answer)


def table_line(suite, tool, results):
    own = {row: runs for row, runs in results.items() if solved(row, runs[tool])}
    times = [runs[tool].seconds for runs in own.values()]
    cells = [suite, tool, f"{len(own)}/{len(results)}", f"{sum(times):.1f}", f"{max(times, default=0):.2f}"]
    cells.append(max(runs[tool].megabytes for runs in results.values()))
    if tool == OURS or not own:
        return [*cells, "", "", ""]
    missed = [row for row, runs in own.items() if not solved(row, runs[OURS])]
    ours = sum(row.timeout if row in missed else runs[OURS].seconds for row, runs in own.items())
    return [*cells, len(missed), f"{ours:.1f}", f"{sum(times) / ours:.2f}"]


def table(suites, tools, disputes):
    head = "suite", "tool", "solved", "total", "slowest", "peak MB", f"{OURS} missed", f"{OURS}'s total", "ratio"
    lines = [head, ["---"] * len(head), *(table_line(name, tool, suites[name]) for name in suites for tool in tools)]
    text = ["| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines]
    note = (
        "Times are wall seconds on the rows that the tool solved. "
        f"The last three columns are for those rows too, and one that {OURS} missed counts as the limit."
    )
    return "\n".join([*text, "", note, "", *(f"- **Verdicts disagree** on {each}" for each in disputes)])


def cactus(suites, tools):
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = min(len(suites), 3)
    lines = -(-len(suites) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * lines), layout="constrained")
    for number, (suite, results) in enumerate(suites.items(), 1):
        axes = figure.add_subplot(lines, columns, number, xlabel="rows solved", ylabel="seconds for a row")
        for tool in tools:
            times = sorted(runs[tool].seconds for row, runs in results.items() if solved(row, runs[tool]))
            axes.plot(range(1, len(times) + 1), times, marker=".", label=f"{tool} ({len(times)})")
        axes.set(title=suite, xlim=(0, len(results) + 0.5), ylim=(0.01, 1.5 * max(row.timeout for row in results)))
        axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
    return picture.getvalue()


def pair(text):
    name, value = text.split("=", 1)
    return name, value


def main(options):
    tools = {OURS: options.command} | dict(options.peer)
    for tool, command in tools.items():
        if not shutil.which(program := next(iter(shlex.split(command)), "")):
            raise InputError(f"{tool}: there is no program {program!r}")
    if not (rows := list(chosen_rows(options))):
        raise InputError("no row of any instances.csv is chosen")
    out, suites = make_folder(options.out), {}
    results = run_all(rows, tools, out / "runs.csv")
    for row, runs in results.items():
        suites.setdefault(row.suite, {})[row] = runs
    if len(suites) > 1:
        suites["all suites"] = results
    disputes = [f"{row}: {sides}" for row, runs in results.items() if (sides := disagreement(row, runs))]
    print("\n" + (text := table(suites, tools, disputes)))
    write_whole(out / "table.md", text.encode())
    write_whole(out / "cactus.png", cactus(suites, tools))
    return int(bool(disputes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", help="folders, in or below which each instances.csv is a suite")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--peer", type=pair, action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--command", default=COMMAND, help=f"relucid's own (default: {COMMAND})")
    parser.add_argument("--match", type=re.compile, default="", metavar="REGEX", help="in 'suite network property'")
    where = "only rows with this value in a column of the suite's answers.csv, such as sample=yes"
    parser.add_argument("--where", type=pair, action="append", default=[], metavar="COLUMN=REGEX", help=where)
    parser.add_argument("--timeout", type=float, metavar="S", help="in place of each row's own limit")
    try:
        sys.exit(main(parser.parse_args()))
    except (ValueError, re.error) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; the same command goes on from here\n")
