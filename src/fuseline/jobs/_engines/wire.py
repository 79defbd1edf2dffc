"""Turn the two messages of every batch into Python's own types, and back, for a local worker's channel.

Pickle imports a module for each class or function that it meets, and a dtype takes it longer still. With those, a
small job spent a third of its round trip there.
"""

from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any

import numpy as np

from fuseline.jobs._messages import Batch, Part, WorkerReply, WorkerRequest

_CODES = {np.dtype(code).type: code for code in "?bBhHiIlLqQefdFD"}


def _flat_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.isbuiltin == 1 and (code := _CODES.get(dtype.type)) and array.size and array.flags.c_contiguous:
        return array.shape, code, PickleBuffer(array)
    return array


def _arrays(flat: Sequence[Any]) -> list[Any]:
    return [np.ndarray(*array) if type(array) is tuple else array for array in flat]


def flattened(message: Any) -> Any:
    """A tuple for a request with a batch, a list for a reply, and otherwise the message itself."""
    if type(message) is WorkerRequest and (batch := message.batch) is not None:
        return (*batch[:2], list(map(_flat_array, batch.arrays)), *batch[3:]), message[1:]
    if type(message) is WorkerReply:
        return [[(*part[:3], list(map(_flat_array, part.arrays)), *part[4:]) for part in message.parts], message[1:]]
    return message


def restored(flat: Any) -> Any:
    if type(flat) is tuple:
        batch, rest = flat
        return WorkerRequest(Batch._make((*batch[:2], _arrays(batch[2]), *batch[3:])), *rest)
    if type(flat) is list:
        return WorkerReply([Part._make((*part[:3], _arrays(part[3]), *part[4:])) for part in flat[0]], *flat[1])
    return flat
