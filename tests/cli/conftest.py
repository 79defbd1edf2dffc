import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    def write(name, code):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return path

    return write
