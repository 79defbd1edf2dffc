"""The two functions that the program calls in a worker. Each gives the worker's next message."""

import threading
from typing import Any

import numpy as np

from fuseline.config import configure, get_config
from fuseline.distributed._group import group
from fuseline.distributed._messages import Fault, Raised, Returned, Start
from fuseline.errors import DeviceLostError, DeviceTimeoutError
from fuseline.jobs._packing import loaded_job, pickled_error, taken_apart
from fuseline.runtime.log import recorder


def _outcome(pickled: bytes) -> Returned | Raised | Fault:
    try:
        form = taken_apart(loaded_job(pickled, "its function")(), arrays := list[Any](), [], False)
        recorder.synchronize()
        return Returned(form, arrays)
    except (DeviceLostError, DeviceTimeoutError) as error:
        return Fault(str(error))
    except BaseException as error:
        return Raised(pickled_error(error, f"worker {group.rank}"))


def begin(start: Start) -> Any:
    config = get_config()
    threads, fraction = max(config.cpu_threads // start.sharers, 1), config.memory_fraction / start.sharers
    configure(cpu_threads=threads, memory_fraction=fraction)
    np.random.seed(start.seed)
    group.rank, group.size, group.timeout = start.rank, start.size, start.timeout
    group.thread = threading.Thread(target=lambda: group.posted.put(_outcome(start.pickled)), name="fuseline-train")
    group.thread.daemon = True
    group.thread.start()
    return group.next_message()


def resume(answer: Any) -> Any:
    group.answers.put(answer)
    return group.next_message()
