"""Put a model in the job service: load it on every worker, check its batching, warm it up, and submit requests.

A model is two jobs. One is batched, and takes the requests that batching is known to suit. The other runs any request
alone, so batching never changes which requests have an answer.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import ArgumentError
from fuseline.jobs import Hints, JobFuture, Padding, Service
from fuseline.jobs._batching import doubling_to
from fuseline.serving import _probe
from fuseline.serving._datatypes import is_string
from fuseline.serving._errors import logger
from fuseline.serving._signature import Arrays, Batching, Signature
from fuseline.serving._target import Job, Target, signature_of

_LOAD, _ALONE, _BATCHED = "load", "model", "batched model"
_AT_START = Hints(timeout=300)
_USUAL_BATCH = 32  # rows


@functools.cache
def _hints(high_priority: bool, timeout: float, max_batch: int) -> Hints:
    return Hints(high_priority=high_priority, timeout=timeout, max_micro_batch=max_batch)


def _arrays(results: tuple[Any, ...]) -> list[NDArray[Any]]:
    return [np.array(value, object) if isinstance(value, list) else np.asarray(value) for value in results]


def _padding(signature: Signature) -> Padding | None:
    if signature.batching is None or signature.padded_axis is None:
        return None
    axes = signature.padded(signature.inputs)
    values = {place: signature.pad_value(place) for place in axes}
    return Padding(signature.batching.buckets, axes, values, result_axes=signature.padded(signature.outputs) or None)


class Model:
    def __init__(
        self,
        service: Service,
        target: Target,
        batching: Batching | None,
        sizes: Mapping[str, int],
        max_batch: int | None,
    ) -> None:
        """`batching` replaces what a function declares. `sizes` are for the named axes of made-up requests."""
        service.register(_LOAD, signature_of, warm_up=[(target,)])
        declared: Signature = service.submit(_LOAD, target, hints=_AT_START).result()
        self.signature = signature = dataclasses.replace(declared, batching=batching or declared.batching)
        self._service, self._job, self._max_batch = service, Job(target), max_batch
        self._padded, self._masks = signature.padded(signature.inputs), list[int]()
        for name, size in sizes.items():
            if size < 1 or not any(name in spec.shape for spec in signature.inputs):
                raise ArgumentError(f"--size {name}={size} must name an axis of an input, and give it 1 or more")
        service.register(_ALONE, self._job)
        if signature.batching is None:
            self._warm_up_alone(sizes)
        else:
            self._batch(sizes)

    def _warm_up_alone(self, sizes: Mapping[str, int]) -> None:
        examples = self.signature.examples or [_probe.made_up(self.signature, sizes)]
        try:
            self._service.register(_ALONE, self._job, warm_up=list(map(tuple, examples)))
        except Exception as error:
            if self.signature.examples:
                raise
            logger.warning("the model is not warmed up, since it fails on a made-up request: %r", error)

    def _batch(self, sizes: Mapping[str, int]) -> None:
        signature, most = self.signature, self._max_batch
        register = functools.partial(
            self._service.register,
            _BATCHED,
            self._job,
            batched=True,
            rows=True,
            padding=(padding := _padding(signature)),
            gather=[place for place, spec in enumerate(signature.inputs) if is_string(spec.dtype)],
            batch_sizes=doubling_to(most) if most else None,
        )
        if padding:
            sizes = {str(signature.padded_axis): min(_probe.USUAL_SIZE, padding.buckets[-1]), **sizes}
        alone = functools.partial(self._run, _ALONE)
        _probe.check_rows(signature, alone, sizes)
        if padding:
            register()
            self._masks = _probe.check_padding(signature, alone, functools.partial(self._run, _BATCHED), sizes)
        register(warm_up=list(map(tuple, signature.examples or [_probe.made_up(signature, sizes)])))

    def _run(self, job: str, request: Arrays) -> Arrays:
        return _arrays(self._service.submit(job, *request, hints=_AT_START).result())

    def _suits_batching(self, arrays: Arrays) -> bool:
        if (batching := self.signature.batching) is None:
            return False
        if not all(array.size and array.shape[:1] == arrays[0].shape[:1] != () for array in arrays):
            return False
        if any(arrays[place].shape[axis] > batching.buckets[-1] for place, axis in self._padded.items()):
            return False
        value = self.signature.pad_value
        return all((arrays[place] != value(place)).any(self._padded[place]).all() for place in self._masks)

    def is_ready(self) -> bool:
        return self._service.ready

    def submit(self, arrays: Arrays, high_priority: bool, timeout: float) -> JobFuture:
        hints = _hints(high_priority, timeout, self._max_batch or _USUAL_BATCH)
        return self._service.submit(_BATCHED if self._suits_batching(arrays) else _ALONE, *arrays, hints=hints)

    def results(self, future: JobFuture) -> dict[str, NDArray[Any]]:
        return dict(zip(self.signature.outputs_by_name, _arrays(future.result()), strict=True))
