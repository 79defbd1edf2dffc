"""Weights and optimiser state as safetensors, which hold no code."""

import contextlib
import json
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fuseline.arrays.array import to_numpy
from fuseline.errors import ArgumentTypeError, WeightsError
from fuseline.nn._module import Module
from fuseline.nn._state import restore
from fuseline.optim import Optimizer
from fuseline.transforms.containers import model_in

_VERSION_KEY, _VERSION = "fuseline_format", 1
_CHECKSUM_KEY = "fuseline_crc32"  # A file need not have it.
_OPTIMIZER = "optimizer/"  # starts the names of an optimiser's tensors


def _tensors(model: Module, optimizer: Optimizer | None) -> dict[str, Any]:
    if not isinstance(model := model_in(model), Module) or not isinstance(optimizer, Optimizer | None):
        given = f"a {type(model).__name__}" + f" and a {type(optimizer).__name__}" * (optimizer is not None)
        raise ArgumentTypeError(f"after the path come a module and perhaps an optimiser, and not {given}")
    state = {} if optimizer is None else optimizer.state_dict()
    return model.state_dict() | {_OPTIMIZER + name: array for name, array in state.items()}


def _checksum(tensors: Mapping[str, Any]) -> str:
    """Of each tensor's name, dtype, shape and bytes, in the order of the names."""
    crc = 0
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}\n".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8), crc)
    return f"{crc:08x}"


def _serialised(tensors: dict[str, Any]) -> tuple[bytes, memoryview]:
    """The header and the data. The library writes metadata in a random order, and one state must give one file."""
    from safetensors.numpy import save as serialised

    content = serialised(tensors)
    end = 8 + int.from_bytes(content[:8], "little")
    metadata = {_VERSION_KEY: str(_VERSION), _CHECKSUM_KEY: _checksum(tensors)}
    header = json.dumps({"__metadata__": metadata} | json.loads(content[8:end]), separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, memoryview(content)[end:]


def save(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Write a checkpoint. Whenever this is cut short, the path still has its old file, whole."""
    tensors = {name: np.asarray(to_numpy(array), order="C") for name, array in _tensors(model, optimizer).items()}
    content, target = _serialised(tensors), Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except FileNotFoundError:
        raise FileNotFoundError(f"{os.fspath(path)} cannot be saved, because its folder does not exist") from None
    finally:
        partial.unlink(missing_ok=True)


def read_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tensors of any safetensors file, as real NumPy arrays by name. A checksum, if it has one, must match."""
    import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as file:
        start = file.read(4)
    try:
        with safe_open(path, "numpy") as opened:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = opened.metadata() or {}
            version = metadata.get(_VERSION_KEY, str(_VERSION))
            if version != str(_VERSION):
                raise WeightsError(f"{path} has format {version}, and this fuseline reads {_VERSION}; upgrade it")
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118  It is no dict.
    except (SafetensorError, AttributeError, TypeError) as error:
        pickled = start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04"))
        advice = "; it looks like a pickle, which fuseline never opens" * pickled
        raise WeightsError(
            f"{path} is cut short, or is no safetensors file that NumPy can hold: {error}{advice}"
        ) from None
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(tensors):
        raise WeightsError(
            f"{path} is damaged: its tensors do not match its checksum. If it was edited on purpose, "
            f"remove {_CHECKSUM_KEY} from its metadata"
        )
    return tensors


def load(
    path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None, strict: bool = True
) -> tuple[list[str], list[str]]:
    """Fill a model, and an optimiser, from a file of ours or of PyTorch's. On any error neither is changed.

    Without `strict`, names that only one side has are passed over. It gives the missing and the unexpected ones.
    """
    targets = _tensors(model, optimizer)
    state = {n: x for n, x in read_weights(path).items() if optimizer is not None or not n.startswith(_OPTIMIZER)}
    module: Module = model_in(model)
    return restore(targets, state, *module._allowances(), strict, os.fspath(path))
