"""The native code by which a region works a GPU: calls of its driver, or else of its session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller

from fuseline.codegen import ir
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.scalar import BOOL, I32, I64, U8, Expr, constant, select
from fuseline.loops.model.code import Code, Given
from fuseline.loops.model.offload import REQUEST, STATE_WORDS, Offload, Word


def offload_of(code: Code) -> Offload:
    assert code.offload is not None
    return code.offload


def _table(code: Code) -> Expr:
    return code.given("table", Given(lambda session: session.table))


def word(code: Code, which: int) -> Expr:
    return code.load(_table(code), I64, 8 * which)


def ask(code: Code, method: str, *words: Expr) -> Expr:
    """Call a method of the session. The result is a new reference, or 0 with an error set."""
    for slot, each in enumerate(words, code.slot(*REQUEST)):
        code.put(slot, each)
    caller = code.given(("ask", method), methodcaller(method))
    return code.call("PyObject_CallOneArg", I64, caller, code.load(STATE, I64, 8 * code.slot("session")))


def _in_context(code: Code, calls: Callable[[], Expr]) -> Expr:
    """Whether the driver has done what they ask."""
    entered = code.call(word(code, Word.PUSH), I32, word(code, Word.CONTEXT))
    code.add(ir.Assign(status := ir.Variable(I32), entered))
    with code.when(entered.eq(0)):
        code.add(ir.Assign(status, calls()))
        code.call(word(code, Word.POP), I32, code.address_of(code.slot("context")))
    return code.read(status).eq(0)


def _by_driver(code: Code, natively: Callable[[], Expr], method: str, *words: Expr) -> None:
    """If the driver refuses, the session tries, and so raises the right error."""
    with code.when(~_in_context(code, natively) if offload_of(code).is_native else constant(1, BOOL)):
        code.do("Py_DecRef", result := ask(code, method, *words))
        code.check(result.ne(0))


def exchanged(code: Code) -> int:
    """The first of the slots through which words go to the device and come back."""
    return code.slot("exchanged", STATE_WORDS)


def download(code: Code, address: Expr, nbytes: Expr) -> Expr:
    """Gives the host's address of the bytes."""
    first = exchanged(code)

    def natively() -> Expr:
        stream = word(code, Word.STREAM)
        status = code.call(word(code, Word.DOWNLOAD), I32, code.address_of(first), address, nbytes, stream)
        return status | code.call(word(code, Word.WAIT), I32, stream)

    if not code.dry:
        _by_driver(code, natively, "download", address, nbytes, constant(first, I64))
    return code.address_of(first)


def _arguments(code: Code, words: Sequence[Expr]) -> int:
    """Lay them out, after a pointer to them. Gives the slot of the first."""
    first = code.slot(("arguments", len(words)), len(words) + 1) + 1
    code.put(first - 1, code.address_of(first))
    for slot, each in enumerate(words, first):
        each = each.to(U8) if each.type == BOOL else each
        code.add(ir.Store(memory_at(code.address_of(slot), each.type), constant(0, I64), each, None))
    return first


def _start(code: Code, call: Expr, kernel: ir.Kernel, groups: Expr, first: int) -> Expr:
    """The kernel is the last of the region's so far."""
    grid = [groups.to(I32), *(constant(each, I32) for each in (1, 1, kernel.functions[0].threads, 1, 1, 0))]
    code.add(ir.Store(memory_at(_table(code), I64), constant(Word.LAUNCHES, I64), word(code, Word.LAUNCHES) + 1, None))
    function = word(code, Word.FUNCTIONS + len(offload_of(code).kernels) - 1)
    return code.call(call, I32, function, *grid, word(code, Word.STREAM), code.address_of(first - 1), constant(0, I64))


def launch(code: Code, kernel: ir.Kernel, offsets: list[int], words: Sequence[Expr], groups: Expr) -> None:
    """`offsets` has the scalars that say where each buffer's address lies in its block of memory."""
    (kernels := offload_of(code).kernels).append((kernel, offsets))
    with code.when(groups > 0):
        first = _arguments(code, words)
        request = constant(len(kernels) - 1, I64), groups, constant(first, I64)
        _by_driver(code, lambda: _start(code, word(code, Word.LAUNCH), kernel, groups, first), "launch", *request)


def launch_on_state(
    code: Code, kernel: ir.Kernel, words: Sequence[Expr], groups: Expr, state: tuple[Expr, int], cooperates: bool
) -> Expr:
    """Upload so many of the exchanged words to this address, and launch. False if the driver has refused."""
    offload_of(code).kernels.append((kernel, []))
    first, (address, count), call = _arguments(code, words), state, word(code, Word.LAUNCH)

    def natively() -> Expr:
        host, nbytes = code.address_of(exchanged(code)), constant(8 * count, I64)
        sent = code.call(word(code, Word.UPLOAD), I32, address, host, nbytes, word(code, Word.STREAM))
        code.add(ir.Assign(status := ir.Variable(I32), sent))
        with code.when(sent.eq(0)):
            own = select(groups > 1, word(code, Word.COOPERATE), call) if cooperates else call
            code.add(ir.Assign(status, _start(code, own, kernel, groups, first)))
        return code.read(status)

    return _in_context(code, natively)
