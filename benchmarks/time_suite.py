"""Time a verifier's command line on an instances.csv, a process for each row, start-up included.

    taskset -c 0 python benchmarks/time_suite.py INSTANCES.csv [--match REGEX] [--command TEMPLATE]

The template may name another verifier. It must print a line that is `sat` or `unsat`.
"""

import argparse
import os
import re
import shlex
import subprocess
import threading
import time

from relucid.formats.instances import read_instances

RELUCID = "relucid verify {property} --network={network} --timeout {timeout}"


def measure(template, instance, timeout):
    """The verdict, the seconds, and the peak memory in MB."""
    paths = {name: instance.folder / getattr(instance, name) for name in ("network", "property")}
    words = [word for word in shlex.split(template) if instance.network or "{network}" not in word]
    started = time.perf_counter()
    command = [word.format(timeout=timeout, **paths) for word in words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        killer = threading.Timer(timeout + 2, child.kill)
        killer.start()
        verdict = re.search(r"^(un)?sat$", child.stdout.read(), re.MULTILINE | re.IGNORECASE)
        usage = os.wait4(child.pid, 0)[2]
        killer.cancel()
    return verdict[0].lower() if verdict else "unsolved", time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances")
    parser.add_argument("--match", default="", help="only rows whose 'network property' matches")
    parser.add_argument("--command", default=RELUCID)
    parser.add_argument("--timeout", type=int, default=60)
    arguments, rows = parser.parse_args(), []
    for each in read_instances(arguments.instances):
        if re.search(arguments.match, name := f"{each.network} {each.property}"):
            rows.append(measure(arguments.command, each, arguments.timeout))
            print("{:8} {:7.2f} s {:5.0f} MB".format(*rows[-1]), name, flush=True)
    solved = [seconds for verdict, seconds, _ in rows if verdict != "unsolved"]
    print(
        f"{len(solved)} of {len(rows)} solved in {sum(solved):.1f} s; slowest {max(solved, default=0):.2f} s", end="; "
    )
    print(f"peak {max(memory for _, _, memory in rows):.0f} MB")
