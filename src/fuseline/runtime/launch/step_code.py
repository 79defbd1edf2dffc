"""The source of a plan's step, printed when someone asks to see it."""

from typing import NamedTuple

from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.config import Config
from fuseline.graph.ir.calls import Call
from fuseline.graph.passes.products import is_generated
from fuseline.graph.plan import Product, Step
from fuseline.runtime.launch.kernels import KernelCache


class StepCode(NamedTuple):
    step: Step
    kernels: KernelCache
    config: Config

    def source(self) -> str:
        (step, kernels, config), work = self, self.step.work
        if isinstance(work, Product) and not is_generated(work.left, work.right, kernels.backend.target):
            left, right = work.left, work.right
            text = f"BLAS: {left.dtype}{list(left.shape)} @ {right.dtype}{list(right.shape)}"
            return text + " + bias" * work.bias + ", ReLU" * work.relu
        try:
            if isinstance(work, Call):
                return str(work.code.source(kernels, config))
            return kernels.printed(kernels.arranged(work, step.sizes, config)[0], config)[1]
        except UnsupportedByDevice as lack:
            return f"Runs on the CPU, because {kernels.backend.info} lacks {lack}."
