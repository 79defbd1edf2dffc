import dataclasses

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.codegen import ir
from fuseline.codegen.templates import choice
from fuseline.runtime.device import device_for

from support import assert_same, sample

pytestmark = pytest.mark.every_platform

PROGRAMS = {
    "map": lambda xp, x: x[1:, ::2] * 2 + x[:-1, :1],
    "reductions": lambda xp, x: [x.max(), x.max(0), x.argmin(1)],
    "product": lambda xp, x: x @ x.T,
    "stencil": lambda xp, x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2],
    "gather": lambda xp, x: x[xp.arange(50)[::-1] % 7],
    "primitives": lambda xp, x: [xp.sort(x.ravel()), x.cumsum(1), x[x > 3], xp.bincount(x.astype("int32").ravel())],
}


@pytest.fixture
def debugging(device):
    fl.configure(debug=True, min_gpu_elements=0, execution_mode="deferred")


@pytest.mark.parametrize("name", PROGRAMS)
def test_checked_kernels_give_numpys_answers(debugging, name):
    host = np.random.default_rng(0).integers(0, 9, (67, 131)).astype("float32")
    for _ in range(4):  # often enough for a graph to be due
        assert_same(PROGRAMS[name](xp, xp.array(host)), PROGRAMS[name](np, host))


def shifted(body, kind, by):
    """With a fault that a template might have."""
    for step in body:
        if isinstance(step, kind):
            yield dataclasses.replace(step, index=step.index + by)
        else:
            inner = {part: getattr(step, part) for part in ("body", "then", "otherwise") if hasattr(step, part)}
            parts = {part: list(shifted(steps, kind, by)) for part, steps in inner.items()}
            yield dataclasses.replace(step, **parts) if parts else step


@pytest.mark.parametrize("by", [-1, 1, 1 << 28])
@pytest.mark.parametrize(("kind", "buffer"), [(ir.Load, 0), (ir.Store, 1)])
def test_a_generated_kernel_that_strays_is_an_error(debugging, monkeypatch, kind, buffer, by):
    def faulty(key, build=choice.build):
        kernel = build(key)
        functions = [dataclasses.replace(f, body=list(shifted(f.body, kind, by))) for f in kernel.functions]
        return dataclasses.replace(kernel, functions=functions)

    host = sample(1024, "float32")
    fl.configure(kernel_cache=False, cache_graphs=False)
    device_for(fl.get_config()).drop_plans()
    with monkeypatch.context() as patch:
        patch.setattr(choice, "build", faulty)
        with pytest.raises(fl.DeviceError, match=f"outside its buffer {buffer}, which holds 1,024 elements of float32"):
            fl.evaluate(-xp.array(host))
    assert_same(-xp.array(host), -host)
