"""The `fuseline` command."""

import sys

from fuseline.errors import FuselineError


def main() -> None:
    from fuseline.cli.commands import app

    try:
        app(prog_name="fuseline")
    except FuselineError as error:
        sys.exit(f"fuseline: {error}")
