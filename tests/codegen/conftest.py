import pytest

import fuseline as fl
from fuseline.codegen import templates


@pytest.fixture
def keys(monkeypatch):
    """Of the kernels that are arranged."""
    found, arrange = [], templates.arrange
    monkeypatch.setattr(templates, "arrange", lambda *args: found.append((own := arrange(*args))[0]) or own)
    fl.configure(cache_graphs=False)
    return found
