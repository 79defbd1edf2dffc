import pytest

import fuseline as fl
from fuseline.codegen.templates import choice


@pytest.fixture
def keys(monkeypatch):
    """Of the kernels that are arranged."""
    found, arrange = [], choice.arrange
    monkeypatch.setattr(choice, "arrange", lambda *args: found.append((own := arrange(*args))[0]) or own)
    fl.configure(cache_graphs=False)
    return found
