"""Move arrays straight between NVIDIA cards, through NVIDIA's own binding of NCCL. It copies bytes and adds nothing."""

import platform
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fuseline import numpy as xp
from fuseline.backends.installation import extra
from fuseline.backends.peers import CUDA, peers_of
from fuseline.distributed._group import group
from fuseline.distributed._messages import Purpose
from fuseline.errors import DeviceError
from fuseline.numpy._devices import opened
from fuseline.runtime.log.records import lock

_connection: list["Cards | None"] = []  # once the workers have compared their devices


def _binding() -> Any:
    try:
        import nccl.core
    except ImportError as error:
        raise DeviceError(
            f"workers on several NVIDIA cards need NCCL ({error}). It comes with {extra('nccl')}, "
            "or with `nccl12` beside `cuda12`"
        ) from error
    return nccl.core


def _as_bytes(array: Any) -> Any:
    """Asking for the interface puts all later work on the card after the work that makes the array."""
    interface = array.__cuda_array_interface__ | {"shape": (array.nbytes,), "typestr": "|u1", "strides": None}
    return SimpleNamespace(__cuda_array_interface__=interface, array=array)


class Cards:
    """Every worker makes one, on its usual device. The methods take dense vectors, and wait for their transfer."""

    def __init__(self, purpose: Purpose) -> None:
        nccl, device = _binding(), opened(None)
        self._backend: Any = device.backend
        self._residency, self.device, self.size = device.residency, device.backend.info, group.size
        token = group.meet(purpose, None if group.rank else bytes(nccl.get_unique_id()))[0]
        with group.watched("connecting through NCCL"), lock, self._backend.active():
            self._communicator = nccl.Communicator.init(self.size, group.rank, nccl.UniqueId.from_bytes(token))

    def _transferred(self, collective: Callable[[Any, Any], None], source: Any, length: int) -> Any:
        target = xp.empty(length, source.dtype, device=self.device)
        buffers = [_as_bytes(array[...]) for array in (source, target)]
        with group.watched("a transfer through NCCL"), lock, self._backend.active():
            collective(*buffers)
            self._backend.synchronize()
            buffers.clear()
            self._residency.end_exports()  # Work on an array that is still exported would not be fused.
        return target

    def all_to_all(self, pieces: Any) -> Any:
        """Piece j of worker i becomes piece i of worker j."""
        return self._transferred(self._communicator.alltoall, pieces, pieces.size)

    def all_gather(self, piece: Any) -> Any:
        """Every worker's piece, in rank order."""
        return self._transferred(self._communicator.allgather, piece, piece.size * self.size)


def _card() -> tuple[str, str | None] | None:
    """As NCCL tells cards apart. None where it cannot be used."""
    backend = opened(None).backend
    if sys.platform != "linux" or (peers := peers_of(backend)) is None or peers.kind != CUDA:
        return None
    return platform.node(), backend.info.bus_id


def connection(purpose: Purpose) -> Cards | None:
    """None unless each worker has an NVIDIA card to itself."""
    if not _connection:
        cards = group.meet(purpose, _card())
        _connection.append(Cards(purpose) if all(cards) and len(set(cards)) == len(cards) else None)
    return _connection[0]
