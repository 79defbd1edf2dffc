import json
import math
import pickle
from datetime import timedelta

import pytest

from fuseline.jobs import Hints

ALL = {"preferred_device": "cuda:1", "high_priority": True, "max_micro_batch": 8, "persistent": False}
ALL |= {"prefer_gpu": False, "timeout": 1.5, "max_retries": 0}
BAD = {
    "preferred_device": {ValueError: ["auto", "tpu", "cuda:x", -1], TypeError: [True]},
    "max_micro_batch": {ValueError: [0], TypeError: [1.0, True]},
    "max_retries": {ValueError: [-1], TypeError: ["1"]},
    "timeout": {ValueError: [0, -1, math.inf, math.nan, timedelta(0)], TypeError: ["1", True]},
} | {name: {TypeError: [1, None]} for name in ("high_priority", "persistent", "prefer_gpu")}


@pytest.mark.parametrize("name", ALL)
def test_each_field_is_checked_compared_and_frozen(name):
    for error, values in BAD[name].items():
        for value in values:
            with pytest.raises(error, match=name):
                Hints(**{name: value})
    assert len({Hints(), Hints(**{name: ALL[name]}), Hints().replace(**{name: ALL[name]})}) == 2
    with pytest.raises(AttributeError):
        setattr(Hints(), name, ALL[name])


def test_presets_and_what_is_derived():
    assert (Hints(), Hints(high_priority=True)) == (Hints.DEFAULT, Hints.HIGH_PRIORITY_GPU)
    assert Hints(prefer_gpu=False, persistent=False) == Hints.CPU_ONLY
    assert (Hints().preferred_batch_size, Hints(**ALL).preferred_batch_size) == (1024, 8)
    timeouts = None, 2, 1.1, 1e-5, timedelta(minutes=2, milliseconds=5)
    assert [Hints(timeout=each).timeout_ms for each in timeouts] == [30_000, 2000, 1100, 1, 120_005]
    assert Hints(timeout=timedelta(seconds=2)) == Hints(timeout=2)


def test_hints_survive_json_and_pickle():
    hints = Hints(**ALL | {"timeout": timedelta(seconds=1.5)})
    assert json.loads(json.dumps(hints.to_dict())) == ALL
    assert {Hints.from_dict(ALL), pickle.loads(pickle.dumps(hints))} == {hints}
    with pytest.raises(ValueError, match="no hint 'speed'"):
        Hints.from_dict({"speed": 1})
