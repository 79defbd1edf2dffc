import cloudpickle
import pytest


@pytest.fixture(autouse=True, scope="module")
def functions_go_by_value(request):
    """A worker cannot import a module of tests."""
    cloudpickle.register_pickle_by_value(request.module)
