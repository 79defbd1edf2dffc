import pytest

import fuseline as fl
from fuseline.codegen import ir
from fuseline.codegen.verify import verify
from fuseline.graph.ops.scalar import F32, F64, INDEX32, constant

MEMORY, ZERO, ONE = ir.Memory(F32, 0), constant(0, INDEX32), constant(1, INDEX32)


def mixed_types(builder):
    builder.store(MEMORY, ZERO, constant(1, F32) + constant(1, F64), None)


def wrong_memory(builder):
    builder.store(MEMORY, ZERO, constant(1, F64), None)


def escaping_value(builder):
    inside = []
    builder.loop(ZERO, ONE, 1, (), lambda at, state: inside.append(builder.load(MEMORY, at, None)) or state)
    builder.store(MEMORY, ZERO, inside[0], None)


@pytest.mark.parametrize("fault", [mixed_types, wrong_memory, escaping_value])
def test_a_malformed_kernel_is_refused(fault):
    builder = ir.Builder()
    fault(builder)
    with pytest.raises(fl.CompileError, match="malformed"):
        verify(ir.Kernel(INDEX32, 0, [MEMORY], [], [builder.function("map", 1)]))
