"""`fuseline run --compare`: the script on NumPy and then on fuseline, each in a process of its own."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import fuseline as fl
from fuseline.cli import final_arrays


class _Run(NamedTuple):
    seconds: float
    exit_code: int
    output: bytes
    arrays: dict[str, Path]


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


def _timed(argv: Sequence[str], accelerate: Sequence[str] | None, folder: Path, given: _Input | None) -> _Run:
    """On NumPy if `accelerate` is None. Saving its arrays does not count."""
    folder.mkdir()
    command = [sys.executable, "-m", final_arrays.__name__, str(folder), json.dumps(accelerate), *argv]
    environment = os.environ | {"FUSELINE_DEVICE": fl.get_config().device}
    start, output = time.time(), bytearray()
    stdin = subprocess.PIPE if given else None
    with subprocess.Popen(command, env=environment, stdin=stdin, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if given:
            threading.Thread(target=given.feed, args=(process.stdin,), daemon=True).start()
            process.stdin = None
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            output += chunk
            if accelerate is not None:
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
    code, (ended, arrays) = process.returncode, final_arrays.saved(folder)
    return _Run((ended or time.time()) - start, code if code >= 0 else 128 - code, bytes(output), arrays)


def compare(argv: Sequence[str], accelerate: Sequence[str]) -> int:
    """Fuseline's run comes last, so its output is shown and its files are the ones that stay."""
    given = None if sys.stdin is None or sys.stdin.isatty() else _Input()
    print("fuseline: running it on NumPy first, with its output hidden", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        theirs = _timed(argv, None, Path(folder, "numpy"), given)
        ours = _timed(argv, list(accelerate), Path(folder, "fuseline"), given)
        arrays = final_arrays.verdict(theirs.arrays, ours.arrays)
    if theirs.exit_code or ours.exit_code:
        verdict = (
            f"no speed-up to report: the exit code was {theirs.exit_code} on NumPy and {ours.exit_code} on fuseline"
        )
    else:
        verdict = (
            f"NumPy {theirs.seconds:.2f} s, fuseline {ours.seconds:.2f} s, start-up and compilation included: "
            f"speed-up {theirs.seconds / ours.seconds:.2f}x. "
            f"The printed output {'is the same' if theirs.output == ours.output else 'differs'}. {arrays}"
        )
    print(f"fuseline: {verdict}", file=sys.stderr)
    return ours.exit_code
