"""Cache compiled code on disk. A damaged folder or file only causes the code to be compiled again.

An entry is named by a hash of its source and its compiler, and starts with a hash of that name and its contents.
Entries are put in place by renaming, so processes can share the folder without a lock.
"""

import contextlib
import hashlib
import os
import re
import sys
from functools import cache, lru_cache
from pathlib import Path

from fuseline.config import Config

# Beside the kernels: rewritten Python, and the CPU's thread pool and printed kernels. They have a limit of their own.
SUPPORT, _SUPPORT_LIMIT = "support", 64 << 20
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")  # with the ending of a file still being written
_DIGEST = 32


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


class DiskCache:
    def __init__(self, cache_dir: Path, limit: int, folder: str = "kernels") -> None:
        self.folder, self._limit = cache_dir / folder, limit
        self._room = -1  # bytes that may be written before the folder is measured again

    @staticmethod
    def name(fingerprint: str, source: str) -> str:
        return hashlib.sha256(f"{fingerprint}\0{source}".encode()).hexdigest() + ".kernel"

    def read(self, name: str) -> bytes | None:
        try:
            content = (self.folder / name).read_bytes()
        except OSError:
            return None
        if content[:_DIGEST] != _checksum(name, content[_DIGEST:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)
        return content[_DIGEST:]

    def write(self, name: str, binary: bytes) -> None:
        import tempfile  # A run that finds everything here never needs it, and it takes 4 ms.

        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what it holds is run as code
            descriptor, temporary = tempfile.mkstemp(prefix=f"{name}.", dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(name, binary) + binary)
                os.replace(temporary, self.folder / name)
            finally:
                Path(temporary).unlink(missing_ok=True)
            self._room -= _DIGEST + len(binary)
            if self._room < 0:
                # Other processes write too, so look again well before the limit.
                self._room = (self._limit - self.shrink(self._limit)) // 8

    def entries(self) -> list[tuple[Path, int]]:
        """Each file and its size, least recently used first."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if _OURS.fullmatch(file.name):
                        found.append((file.stat().st_mtime_ns, Path(file.path), file.stat().st_size))
        return [(path, size) for _, path, size in sorted(found)]

    def shrink(self, limit: int) -> int:
        """Delete entries until the rest fit, and return how many bytes are left."""
        entries = self.entries()
        total = sum(size for _, size in entries)
        for path, size in entries:
            if total > limit or limit == 0:
                with contextlib.suppress(OSError):
                    path.unlink(missing_ok=True)
                    total -= size
        return total


@cache
def fingerprint_of(*packages: str) -> str | None:
    """Of the interpreter and these packages of ours, to name what they make. None if their source cannot be read."""
    try:
        folders = [Path(__file__).parents[1] / package for package in packages]
        texts = [file.read_bytes() for folder in folders for file in sorted(folder.glob("**/*.py"))]
    except OSError:
        return None
    interpreter = sys.version, sys.implementation.cache_tag, sys.flags.optimize, sys._xoptions
    return f"{interpreter} {hashlib.sha256(bytes(1).join(texts)).hexdigest()}" if texts else None


_opened = lru_cache(maxsize=8)(DiskCache)


def kernels_on_disk(config: Config) -> DiskCache | None:
    return _opened(config.cache_dir, config.disk_cache_limit) if config.disk_cache else None


def support_on_disk(config: Config) -> DiskCache | None:
    limit = min(config.disk_cache_limit, _SUPPORT_LIMIT)
    return _opened(config.cache_dir, limit, SUPPORT) if config.disk_cache else None
