"""`supports`, and `vnncomp`, which the competition's script calls."""

from argparse import Namespace

import relucid
from relucid.api import capabilities
from relucid.cli.shared import AddCommand, add_search_options, run_search, say, time_left
from relucid.core.errors import InputError


def supports(options: Namespace) -> None:
    print(*capabilities.supports(options.capability), sep="\n")


def vnncomp(options: Namespace) -> None:
    from relucid.api.competition import as_submitted
    from relucid.formats.assignments import as_lines, as_pairs
    from relucid.formats.instances import models_of
    from relucid.formats.outputs import check_not_an_input, write_whole

    networks = models_of(options.network)
    check_not_an_input(options.results, (networks, options.query))
    write_whole(options.results, b"error\n")  # in case this process does not get to say more
    try:
        result = run_search(relucid.verify, options, networks, options.query)
        result = as_submitted(result, networks, options.query, time_left(options))
    except InputError as error:
        say(f"relucid: error: {error}")
        return
    lines: list[str] = ["timeout" if result.verdict == "timed-out" else result.verdict]
    if witness := result.witness:
        lines += as_lines(witness) if witness.declared else [as_pairs(witness)]
    write_whole(options.results, "\n".join([*lines, ""]).encode())
    say(result.reason)


def declare(add: AddCommand) -> None:
    parser = add(supports, "print a capability, as the VNN-LIB standard asks")
    group = parser.add_mutually_exclusive_group(required=True)
    for name in capabilities.CAPABILITIES:
        group.add_argument(f"--{name}", dest="capability", action="store_const", const=name)

    parser = add(vnncomp, "decide one instance, and write the result file of VNN-COMP")
    parser.add_argument("network", metavar="ONNX", help="the network, as instances.csv gives it")
    parser.add_argument("query", metavar="VNNLIB", help="the query")
    parser.add_argument("results", metavar="RESULTS", help="the file to write")
    add_search_options(parser)
