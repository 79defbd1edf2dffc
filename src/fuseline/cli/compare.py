"""`fuseline run --compare`: the script on NumPy and then on fuseline, each in a process of its own."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, NamedTuple

import fuseline as fl


class _Run(NamedTuple):
    seconds: float
    exit_code: int
    output: bytes


class _Input:
    """Standard input, read once and as it comes, so that both runs get the same."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._reading = threading.Lock()

    def feed(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError, ValueError), pipe:  # The script may end without reading it all.
            for number in itertools.count():
                if number == len(self._chunks):
                    with self._reading:
                        if number == len(self._chunks):
                            self._chunks.append(os.read(0, 1 << 16))
                if not self._chunks[number]:
                    return
                pipe.write(self._chunks[number])
                pipe.flush()


def _timed(command: Sequence[str], given: _Input | None, echo: bool) -> _Run:
    start, output = time.perf_counter(), bytearray()
    stdin = subprocess.PIPE if given else None
    with subprocess.Popen([sys.executable, *command], stdin=stdin, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if given:
            threading.Thread(target=given.feed, args=(process.stdin,), daemon=True).start()
            process.stdin = None
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            output += chunk
            if echo:
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
    code = process.returncode
    return _Run(time.perf_counter() - start, code if code >= 0 else 128 - code, bytes(output))


def compare(argv: Sequence[str]) -> int:
    """Fuseline's run comes last, so its output is shown and its files are the ones that stay."""
    given = None if sys.stdin is None or sys.stdin.isatty() else _Input()
    print("fuseline: running it on NumPy first, with its output hidden", file=sys.stderr, flush=True)
    theirs = _timed(argv, given, echo=False)
    command = ["-m", "fuseline", "run", "--device", fl.get_config().device, *argv]
    ours = _timed(command, given, echo=True)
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
