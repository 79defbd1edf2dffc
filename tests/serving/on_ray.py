"""test_ray.py runs this where only 127.0.0.1 exists."""

from pathlib import Path

import psutil

from support import is_gone


def test_a_server_on_ray_answers_and_leaves_nothing(start_server, eventually):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    with start_server("functions.py:shout", "--engine", "ray") as server:
        request = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [2], "data": ["a b", "c"]}]}
        assert [output["data"] for output in server.ready().ask(request)[1]["outputs"]] == [[2, 1], ["A B", "C"]]
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert "raylet" in [process.name() for process in family]
        server.process.terminate()
        assert server.process.wait(120) == 0
        eventually(lambda: all(is_gone(process.pid) for process in family))
