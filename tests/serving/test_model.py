"""Declarations, and the check of batching, on one service with no HTTP before it."""

from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
from fuseline.jobs import Service
from fuseline.serving import tensors
from fuseline.serving._model import Model
from fuseline.serving._signature import Batching
from fuseline.serving._target import Target

FUNCTIONS = Path(__file__).with_name("functions.py")
ROWS = {"x": ("float32", ["batch", "length"])}


@pytest.fixture(scope="module")
def service():
    with fl.settings(device="cpu"), Service(devices=["cpu"]) as service:
        yield service


def served(service, name, batching=None):
    return Model(service, Target.named_by(f"{FUNCTIONS}:{name}"), batching, {}, 2)


def answers(model, *requests):
    futures = [model.submit(request, False, 120.0) for request in requests]
    return [model.results(future) for future in futures]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("centre", "does not treat each row alone: in a batch, the output 'y' differs by"),
        ("average", "does not mask what is added to the axis 'length': the output 'y' differs by"),
        ("scale", "does not treat each row alone"),
        ("least", "does not mask"),
        ("greatest", "does not mask"),
        ("uncut", r"the output 'y' has the shape \[2, 8\], and not \[2, 3\]"),
        ("picky", "batching cannot be checked.*too small.*`examples`"),
        ("_small", "must declare its tensors"),
        ("absent", "functions.py:absent does not exist"),
    ],
)
def test_a_model_is_refused_with_the_cause(service, name, cause):
    with pytest.raises(ValueError, match=cause):
        served(service, name)


def test_another_value_to_pad_with_can_make_padding_right(service):
    model = served(service, "least", Batching((8,), None, {"x": np.inf}))
    requests = [np.arange(1, 1 + length, dtype="f4")[None] * sign for length in (1, 5, 8, 20) for sign in (1, -1)]
    assert [x["y"].tolist() for x in answers(model, *([x] for x in requests))] == [x.min(1).tolist() for x in requests]


def test_examples_replace_made_up_requests_and_a_bad_request_fails_alone(service):
    model = served(service, "picky_with_examples")
    futures = [model.submit([np.array([value])], False, 120.0) for value in (101, 102, 5, 104, 105)]
    assert isinstance(futures.pop(2).exception(), ValueError)
    assert [model.results(future)["y"].tolist() for future in futures] == [[202], [204], [208], [210]]


def test_strings_are_gathered_and_dealt_out(service):
    requests = [["a b", "c\0"], [], ["naïve"], ["", "d e f", "g"]]
    found = answers(served(service, "shout"), *([np.array(texts, object)] for texts in requests))
    assert [x["loud"].tolist() for x in found] == [[text.upper() for text in texts] for texts in requests]
    assert [x["words"].tolist() for x in found] == [[2, 1], [], [1], [0, 3, 1]]


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ({"x": "float32"}, {}, "'x' is declared as 'float32', but needs a dtype and a shape"),
        ({"x": ("float32", [1.5])}, {}, "needs a dtype and a shape"),
        ({"x": (complex, [1])}, {}, "which the protocol cannot carry"),
        ({"z": ("float32", [1])}, {}, r"must take the inputs \['z'\] by name"),
        ({"x": ("float32", [1, 3])}, {"batched": True}, "first axis to be of any size"),
        ({"x": (str, ["batch", 1])}, {"batched": True}, "only one axis"),
        ({"x": ("float32", ["batch", None])}, {"buckets": [8]}, "nothing to pad"),
        ({"x": ("float32", ["batch", "h", "w"])}, {"buckets": [8]}, "say which axis to pad.*h, w"),
        (ROWS, {"buckets": [8], "pad_with": {"y": 1}}, "given for 'y'"),
        (ROWS, {"examples": [{"x": [1]}]}, r"in an example, 'x' has the shape \[1\]"),
    ],
)
def test_a_bad_declaration_names_its_cause(inputs, options, cause):
    with pytest.raises(fl.FuselineError, match=cause):
        tensors(inputs, ROWS, **options)(lambda x: x)


def test_a_declared_function_can_still_be_called():
    assert tensors(ROWS, ROWS)(lambda x: x + 1)(2) == 3
