import pytest

from fuseline.transforms import jit


@pytest.fixture
def traces(monkeypatch):
    """How many times Python has run under a tracer."""
    made, record = [], jit.record_call
    monkeypatch.setattr(jit, "record_call", lambda *args: made.append(1) or record(*args))
    return made
