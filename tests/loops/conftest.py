import pytest

import fuseline as fl
from fuseline.interop.hot_loops import hooks, work
from fuseline.profiling.loops import reports


@pytest.fixture(autouse=True)
def forget_other_tests_loops():
    for table in hooks, reports:
        table.clear()
    work.done = 0


@pytest.fixture
def gpu(device, device_name):
    if device == "cpu":
        pytest.skip("it is for a GPU")
    fl.configure(min_gpu_elements=None)
    return device_name(device)
