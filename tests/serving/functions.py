"""What the tests serve."""

import os
import time

import ml_dtypes
import numpy as np

from fuseline.serving import tensors

DTYPES = {"BOOL": bool, "INT8": "i1", "INT64": "i8", "UINT64": "u8", "FP16": "f2", "FP32": "f4", "FP64": "f8"}
DTYPES |= {"BF16": ml_dtypes.bfloat16, "text": str, "raw": bytes}
EVERY = {name: (dtype, [None, 2]) for name, dtype in DTYPES.items()}


class OwnError(ValueError):
    pass


@tensors(EVERY, EVERY)
def echo(**inputs):
    return inputs


@tensors({"order": (str, [2]), "x": ("float32", ["n"]), "y": ("int8", ["n"])}, {"sum": ("float32", ["n"])})
def obey(order, x, y):
    """Adds, after doing as it is told."""
    verb, word = order
    if verb == "wait for":
        while not os.path.exists(word):
            time.sleep(0.005)
    elif verb == "note":
        with open(word, "a") as file:
            file.write(f"{int(y[0])} ")
    elif verb == "refuse":
        raise OwnError(f"no use for {word} in {__file__} or {os.path.dirname(__file__)!r}")
    elif verb == "fail":
        raise RuntimeError(f"{word} in {__file__}")
    return x.astype("float64") if verb == "misbehave" else x + y


@tensors({"text": (str, ["batch"])}, {"words": ("int64", ["batch"]), "loud": (str, ["batch"])}, batched=True)
def shout(text):
    assert type(text) is list and all(type(each) is str for each in text)
    return np.array([len(each.split()) for each in text], np.int64), [each.upper() for each in text]


@tensors({"x": ("float32", ["batch", 3])}, {"y": ("float32", ["batch", 3])}, batched=True)
def centre(x):
    return x - x.mean(0)


@tensors({"x": ("float32", ["batch", "length"])}, {"y": ("float32", ["batch"])}, buckets=[8])
def average(x):
    return x.mean(1)


@tensors({"x": ("float32", ["batch", "length"])}, {"y": ("float32", ["batch"])}, buckets=[8])
def least(x):
    return x.min(1)


@tensors({"x": ("float32", ["batch", "length"])}, {"y": ("float32", ["batch", None])}, buckets=[8])
def uncut(x):
    return x * 2


@tensors({"x": ("float32", ["batch", "length"])}, {"y": ("float32", ["batch"])}, buckets=[8])
def greatest(x):
    return x.max(1)


@tensors({"x": ("int64", ["batch", 8])}, {"y": ("float64", ["batch", 8])}, batched=True)
def scale(x):
    return x / x.max()


@tensors({"x": ("float32", ["batch", "length", "width"])}, {"y": ("float32", ["batch", "length"])})
def five_wide(x):
    return x @ np.arange(5, dtype="f4")


def _small(x):
    if int(x.min()) < 100:
        raise ValueError("too small")
    return x * 2


DOUBLES = {"x": ("int64", ["batch"])}, {"y": ("int64", ["batch"])}
picky = tensors(*DOUBLES, batched=True)(_small)
picky_with_examples = tensors(*DOUBLES, batched=True, examples=[{"x": [100, 200]}])(_small)
