"""The `fuseline` command."""

import os
import sys

from fuseline.errors import FuselineError


def _is_plain_run(arguments: list[str]) -> bool:
    """`run SCRIPT ...` has no flag of ours, and the parser would take longer to import than all that a script needs."""
    if len(arguments) < 2 or arguments[0] != "run":
        return False
    return arguments[1][:2] in ("-m", "-c") if arguments[1].startswith("-") else os.access(arguments[1], os.R_OK)


def main() -> None:
    try:
        if _is_plain_run(sys.argv[1:]):
            from fuseline.interop.running import check_device, run_script

            check_device()
            sys.exit(run_script(sys.argv[2:]))
        from fuseline.cli.commands import app

        app(prog_name="fuseline")
    except FuselineError as error:
        sys.exit(f"fuseline: {error}")
