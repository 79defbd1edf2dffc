import pytest

from fuseline.interop.hot_loops import hooks, work
from fuseline.profiling.loops import reports


@pytest.fixture(autouse=True)
def forget_other_tests_loops():
    for table in hooks, reports:
        table.clear()
    work.done = 0
