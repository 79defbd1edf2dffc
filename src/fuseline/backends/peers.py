"""Find a GPU by its DLPack device type, and the `Peers` that orders our work on it against other libraries' work."""

from fuseline.backends import platforms
from fuseline.backends.peer_protocol import CUDA, HOST, MANAGED, ROCM, Peers
from fuseline.backends.protocol import Backend
from fuseline.errors import DeviceError, ExchangeError

__all__ = [
    "CUDA",
    "DEFAULT_STREAMS",
    "HOST",
    "HOST_KINDS",
    "MANAGED",
    "PLATFORMS",
    "ROCM",
    "Peers",
    "device_name",
    "peers_of",
    "reachable",
]

HOST_KINDS = (HOST, 3, 11)  # with the pinned memory of each vendor
PLATFORMS = {CUDA: "cuda", MANAGED: "cuda", ROCM: "hip"}
DEFAULT_STREAMS = {CUDA: 1, MANAGED: 1, ROCM: 0}  # as the array API standard numbers them


known: dict[Backend, Peers] = {}


def peers_of(backend: Backend) -> Peers | None:
    """None for the CPU, and for a device whose memory other libraries cannot address."""
    if backend not in known and backend.info.platform == "cuda":
        from fuseline.backends.cuda.peers import CudaPeers

        known[backend] = CudaPeers(backend)
    elif backend not in known and backend.info.platform == "hip":
        known[backend] = Peers(backend)
    return known.get(backend)


def reachable(kind: int) -> bool:
    try:
        return kind in PLATFORMS and bool(platforms.platform(PLATFORMS[kind]).discover())
    except DeviceError:
        return False


def device_name(kind: int, index: int | None, address: int = 0) -> str:
    """Of the GPU that DLPack calls so. With no index, of the one that holds the address."""
    if not reachable(kind):
        raise ExchangeError(f"fuseline cannot reach DLPack's device type {kind}; see `fuseline doctor`")
    if (index is None or kind == MANAGED) and address:
        from fuseline.backends.cuda.peers import holder_of

        index = holder_of(address)
    return f"{PLATFORMS[kind]}:{index or 0}"
