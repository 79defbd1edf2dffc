"""Write a report to a file. A failure leaves what was there before."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from fuseline.errors import ArgumentError
from fuseline.profiling.figures import Figures
from fuseline.profiling.reports.page import page
from fuseline.profiling.reports.table import table
from fuseline.profiling.reports.trace import chrome_trace

_FORMATS: dict[str, Callable[[Figures], str]] = {".html": page, ".json": chrome_trace, ".txt": table}


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(
            f"cannot save a profile as {str(path)!r}: "
            "end the name in .html for a report, .json for a Chrome trace or .txt for a table"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save a profile as {str(path)!r}: there is no folder {str(path.parent)!r}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save a profile as {str(path)!r}: it is a folder")


def save(figures: Figures, path: str | os.PathLike[str]) -> None:
    path = Path(path)
    check_destination(path)
    text, target = _FORMATS[path.suffix.lower()](figures), path.resolve()
    temporary = target.with_name(f".fuseline-{secrets.token_hex(8)}")  # mkstemp's would be for its owner alone
    try:
        temporary.write_text(text.rstrip("\n") + "\n", "utf-8", newline="\n")
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
