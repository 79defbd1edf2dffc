"""What fuseline uses of `nccl.core`, for workers whose cards are emulators. The bytes cross in files.

A collective reads its source at once, so it finds poison there unless the emulator's work has been waited for.
"""

import dataclasses
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import fuseline as fl
from fuseline.backends import peers
from fuseline.runtime import device as devices

from support.emulator import Emulator

TOKEN = bytes(range(128))


class Card(Emulator):
    def synchronize(self):
        for stream in list(self.streams):
            self.finish(self.record(stream))


class Communicator:
    """`calls` has each collective's name and the bytes of its source."""

    card, folder, calls = None, None, []

    def __init__(self, nranks, rank):
        self.nranks, self.rank = nranks, rank

    @classmethod
    def init(cls, nranks, rank, unique_id):
        assert unique_id == ("id", TOKEN)
        return cls(nranks, rank)

    def _bytes(self, buffer):
        interface = buffer.__cuda_array_interface__
        assert interface["typestr"] == "|u1" and not interface["data"][1]
        return self.card.bytes_at(interface["data"][0], *interface["shape"])

    def _sources(self, name, sendbuf):
        self.calls.append((name, (own := self._bytes(sendbuf)).size))
        files = [self.folder / f"{len(self.calls)}-{rank}" for rank in range(self.nranks)]
        own.tofile(partial := files[self.rank].with_suffix(".partial"))
        partial.rename(files[self.rank])
        while not all(map(Path.exists, files)):
            time.sleep(0.001)
        return np.stack([np.fromfile(file, np.uint8) for file in files])

    def alltoall(self, sendbuf, recvbuf):
        pieces = self._sources("alltoall", sendbuf).reshape(self.nranks, self.nranks, -1)
        self._bytes(recvbuf)[:] = pieces[:, self.rank].ravel()

    def allgather(self, sendbuf, recvbuf):
        self._bytes(recvbuf)[:] = self._sources("allgather", sendbuf).ravel()


def install(folder, bus):
    """From now on this process works on a card that passes for NVIDIA's, at that place on the bus."""
    folder.mkdir(exist_ok=True)
    card = Communicator.card = Card(120)
    card.info, Communicator.folder = dataclasses.replace(card.info, bus_id=f"0000:{bus:02x}:00.0"), folder
    peers.known[card] = peers.Peers(card)
    peers.known[card].kind = peers.CUDA
    devices.opened["cpu:120"] = devices.Device(card, fl.get_config())
    fl.configure(device="cpu:120", min_gpu_elements=0)
    ids = SimpleNamespace(from_bytes=lambda token: ("id", token))
    core = SimpleNamespace(Communicator=Communicator, UniqueId=ids, get_unique_id=lambda: TOKEN)
    sys.modules.update({"nccl": SimpleNamespace(core=core), "nccl.core": core})
