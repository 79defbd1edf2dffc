"""`fuseline run --compare`: the script on NumPy and then on fuseline, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import fuseline as fl


class _Run(NamedTuple):
    seconds: float
    exit_code: int
    output: bytes


def _timed(command: Sequence[str], stdin: IO[bytes] | None, echo: bool, **options: Any) -> _Run:
    if stdin is not None:
        stdin.seek(0)
    start, output = time.perf_counter(), bytearray()
    with subprocess.Popen([sys.executable, *command], stdin=stdin, stdout=subprocess.PIPE, **options) as process:
        assert process.stdout is not None
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            output += chunk
            if echo:
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
    code = process.returncode
    return _Run(time.perf_counter() - start, code if code >= 0 else 128 - code, bytes(output))


def _redirected_input(copy: IO[bytes]) -> IO[bytes] | None:
    """Both runs must read the same input. A pipe may never end, so it is only taken if it has data now."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    if os.name == "posix":
        import select

        if not select.select([sys.stdin], [], [], 0.2)[0]:
            return None
    copy.write(sys.stdin.buffer.read())
    copy.flush()
    return copy


def compare(argv: Sequence[str]) -> int:
    """Fuseline's run comes last, so its output is shown and its files are the ones that stay."""
    with tempfile.TemporaryFile(buffering=0) as copy:
        stdin = _redirected_input(copy)
        theirs = _timed(argv, stdin, echo=False)
        ours = _timed(["-m", "fuseline", "run", "--device", fl.get_config().device, *argv], stdin, echo=True)
    if theirs.exit_code or ours.exit_code:
        verdict = (
            f"no speed-up to report: the exit code was {theirs.exit_code} on NumPy and {ours.exit_code} on fuseline"
        )
    else:
        verdict = (
            f"NumPy {theirs.seconds:.2f} s, fuseline {ours.seconds:.2f} s, start-up and compilation included: "
            f"speed-up {theirs.seconds / ours.seconds:.2f}x. "
            f"The printed output {'is the same' if theirs.output == ours.output else 'differs'}."
        )
    print(f"fuseline: {verdict}", file=sys.stderr)
    return ours.exit_code
