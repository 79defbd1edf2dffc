import asyncio

import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import lang

from support import assert_same, counted, sample

SOURCES = {
    "cuda": 'extern "C" __global__ void scale(float* x, float by) { x[blockIdx.x * blockDim.x + threadIdx.x] *= by; }',
    "wgsl": """
        @group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @group(0) @binding(1) var<uniform> by: f32;
        @compute @workgroup_size(64) fn scale(@builtin(global_invocation_id) at: vec3u) { x[at.x] *= by; }
    """,
}


@fl.kernel
def accumulate(total, x, rate):
    total[lang.global_id()] += rate * x[lang.global_id()]


@pytest.mark.every_platform
def test_a_kernel_writes_host_visible_memory_in_order(accelerator, kind):
    total, x = accelerator.allocate(256, "f4", kind=kind), sample(256)
    with accelerator.view(total) as view:
        view[:] = 1
    with counted() as grown:
        accumulate.launch(256, total, xp.array(x), 2.0)
        with accelerator.view(total) as view:
            assert_same(view, 1 + 2 * x)
            with pytest.raises(ValueError, match="the host has a view"):
                accumulate.launch(256, total, total, 2.0)
    assert kind == "pinned" or not grown["bytes_to_host"]
    before = total * 1
    accumulate.launch(256, total, total, 1.0)
    with accelerator.view(total) as view:
        assert_same([before, view], [1 + 2 * x, 2 + 4 * x])


def test_a_graph_holds_launches_and_operations(accelerator):
    def step(total, x, rate):
        accumulate.launch(256, total, x + 1, rate)
        return total.sum()

    graphs, total, x = accelerator.graphs, xp.zeros(256, "f4"), sample(256)
    graphs.capture("step", step, total, xp.array(x), 1.0)
    for _ in range(3):
        graphs.replay("step")
    graphs.update("step", total, xp.array(-x), 0.5)
    wanted = 4 * (x + 1) + 0.5 * (1 - x)
    assert_same([graphs.replay("step"), total], [wanted.sum(), wanted])
    assert "accumulate" in graphs.to_dot("step")


@pytest.mark.every_platform
def test_compile_does_the_work_of_the_first_launch(accelerator):
    if accelerator.info.platform == "cpu":
        with pytest.raises(fl.CompileError, match="cannot run"):
            accelerator.compile(SOURCES["cuda"], "scale")
        return
    with pytest.raises(fl.CompileError):
        accelerator.compile(
            {language: text.replace("*=", "*= absent *") for language, text in SOURCES.items()}, "scale"
        )
    kernel, x = asyncio.run(accelerator.compile_async(SOURCES, "scale")), xp.array(sample(256))
    with counted() as grown, accelerator.stream("high"):
        accelerator.graphs.capture("scale", lambda x, by: kernel.launch(256, x, by, group=64), x, 2.0)
        accelerator.graphs.update("scale", x, 3.0)
        accelerator.graphs.replay("scale")
    assert grown["compiles"] == grown["disk_cache_hits"] == 0
    assert_same(x, sample(256) * 6)
