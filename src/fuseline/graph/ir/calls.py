"""To the planner, a launch of a user's kernel reads whole storages and writes some of them in place."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Call:
    """Its kernel takes the sizes, then a block for each array operand, then the scalar operands."""

    name: str
    written: tuple[int, ...]  # places among the array operands
    sizes: tuple[int, ...]
    code: Any  # a `runtime.launch.executable.Code`
    sized: bool = False  # whether small operands mean little work, which a user's kernel does not promise
    portable: bool = True  # the CPU can run it, whichever device it was recorded for
    for_cpu: bool = False  # it is a part of float64 work that a GPU lacks, in the form that suits a CPU
