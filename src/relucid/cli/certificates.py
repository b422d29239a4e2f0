"""`check`."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace

import relucid
from relucid.cli import expectations, output
from relucid.cli.shared import FROM_START, AddCommand, add_query, networks_of, say, seconds, time_left
from relucid.core.options import ARITHMETICS


def check(options: Namespace) -> None:
    expectations.begin(options, options.certificate, networks_of(options), options.query)
    run = relucid.check  # importing it takes time, which the limit includes
    arguments = options.certificate, networks_of(options), options.query
    result = run(*arguments, arithmetic=options.arithmetic, timeout=time_left(options))
    line = f"valid: {result.verdict}, {result.arithmetic}" if result.holds else "invalid"
    expectations.judge(options, [(options.query, result if result.holds else replace(result, verdict="invalid"))])
    with suppress(BrokenPipeError):  # the exit status must not depend on the reader
        if options.json:
            output.print_json({"format_version": output.JSON_VERSION} | asdict(result))
        else:
            print(line, flush=True)
        say(result.reason)
    if not result.holds:
        raise SystemExit(1)


def declare(add: AddCommand) -> None:
    parser = add(check, "check a certificate that verify wrote; exit 0 only if it holds")
    parser.add_argument("certificate", metavar="CERTIFICATE", help="the file from verify --certificate")
    add_query(parser)
    parser.add_argument("--arithmetic", choices=ARITHMETICS, help="the one that it must hold in (default: the query's)")
    parser.add_argument("--timeout", type=seconds, metavar="S", help=FROM_START)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    expectations.add_expectations(parser)
