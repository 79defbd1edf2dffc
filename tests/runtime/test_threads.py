"""Any thread may flush the log, at any moment."""

from concurrent.futures import ThreadPoolExecutor, wait

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.runtime.log.records import lock, log


def test_the_size_of_a_pending_array_is_not_read_during_a_flush():
    array = fnp.arange(1 << 16) + 1
    with ThreadPoolExecutor(1) as pool:
        with lock:
            whole = pool.submit(log.whole, array._storage)
            assert not wait([whole], 0.05).done
            fl.synchronize()
        assert whole.result().size == 1 << 16
