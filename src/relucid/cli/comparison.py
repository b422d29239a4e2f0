"""`compare`."""

from relucid.cli.shared import AddCommand


def declare(add: AddCommand) -> None:
    pass
