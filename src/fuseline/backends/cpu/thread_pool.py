"""Run kernels on a pool of threads, in native code that never takes the GIL.

Each thread has a worker slot with a range of the tasks. The range is the same from launch to launch, so the thread's
data stays in its core's cache. A thread that has finished its range steals the tasks that are left in the other slots.

An idle worker spins on its slot for a while before it sleeps, because waking a thread costs more than a small kernel
takes. Each thread wakes at most two more, and the caller does not wait for a worker that wakes too late.

Only the tickets order memory, so the pool does not rely on x86's ordering. The caller fills every slot before it stores
any invitation, which a worker must read before it touches a slot. A worker stores its results before it goes idle,
which the caller must read before it returns. A counter only hands out numbers, so it needs no ordering. A sleeper
stores `asleep` and then reads its cell, and a waker does the reverse. Both are sequentially consistent, so at least one
sees the other's store.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from fuseline.backends.cpu.compiler import LlvmCompiler
from fuseline.backends.disk_cache import DiskCache, support_on_disk
from fuseline.codegen.tuning import Tuning
from fuseline.config import get_config

_SLOTS = 1024
_LOOKS, _LOOKS_A_YIELD = 8192, 32  # before a thread sleeps: some tenths of a millisecond
_IDLE, _INVITED, _WORKING = range(3)  # a slot's ticket
# By architecture: the declaration and the call of what a spinning thread does between looks. Arm's own hint, `yield`,
# does nothing on a core with one thread, whereas `isb` stalls it briefly, as `pause` does.
_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    **dict.fromkeys(
        ("aarch64", "arm64"), ("declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)")
    ),
}


class Step(ctypes.Structure):
    """One function of a kernel, as `llvm_module` describes it."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("function", "arguments", "tasks", "threads"))


class _WorkerSlot(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("counter", "stop", "ticket", "asleep", "lock", "step", "number")),
        ("apart", ctypes.c_int64 * 9),  # from the next slot's cache lines
    )


def _field(name: str, owner: str) -> str:
    found = getattr(_WorkerSlot, name, None) or getattr(Step, name)
    return f"getelementptr i8, ptr {owner}, i64 {found.offset}"


def _address(function: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(function, ctypes.c_void_p).value} to ptr)"


def _source() -> str:
    """The first slot is the caller's, and its ticket says that the pool is taken."""
    give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    declaration, pause = _PAUSES.get(llvm.get_process_triple().partition("-")[0], ("", ""))
    return f"""
%WorkerSlot = type [{ctypes.sizeof(_WorkerSlot)} x i8]
%Step = type [{ctypes.sizeof(Step)} x i8]
{declaration}

; Until the cell no longer holds the value, or the slot is woken.
define internal void @wait(ptr %slot, ptr %cell, i64 %value) {{
entry:
  %asleep = {_field("asleep", "%slot")}
  %lock.at = {_field("lock", "%slot")}
  br label %look
look:
  %looks = phi i64 [0, %entry], [%next, %pause], [%next, %yield]
  %now = load atomic i64, ptr %cell acquire, align 8
  %same = icmp eq i64 %now, %value
  br i1 %same, label %pause, label %done
pause:
  {pause}
  %next = add i64 %looks, 1
  %since = urem i64 %next, {_LOOKS_A_YIELD}
  %due = icmp eq i64 %since, 0
  br i1 %due, label %yield, label %look
yield:
  call i32 {_address(give_way)}()
  %tired = icmp uge i64 %next, {_LOOKS}
  br i1 %tired, label %announce, label %look
announce:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %last = load atomic i64, ptr %cell seq_cst, align 8
  %still = icmp eq i64 %last, %value
  br i1 %still, label %sleep, label %retract
retract:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %woken = icmp eq i64 %was, 0
  br i1 %woken, label %sleep, label %done
sleep:
  %lock = load ptr, ptr %lock.at
  call i32 {_address(ctypes.pythonapi.PyThread_acquire_lock)}(ptr %lock, i32 1)
  br label %done
done:
  ret void
}}

define internal void @wake(ptr %slot) {{
entry:
  %asleep = {_field("asleep", "%slot")}
  %lock.at = {_field("lock", "%slot")}
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %awake = icmp eq i64 %was, 0
  br i1 %awake, label %done, label %release
release:
  %lock = load ptr, ptr %lock.at
  call void {_address(ctypes.pythonapi.PyThread_release_lock)}(ptr %lock)
  br label %done
done:
  ret void
}}

define internal void @take(ptr %step, ptr %counter, i64 %stop) {{
  %function.at = {_field("function", "%step")}
  %arguments.at = {_field("arguments", "%step")}
  %function = load ptr, ptr %function.at
  %arguments = load ptr, ptr %arguments.at
  call void %function(ptr %arguments, ptr %counter, i64 %stop)
  ret void
}}

define internal void @work(ptr %slots, i64 %own, ptr %step) {{
entry:
  %threads.at = {_field("threads", "%step")}
  %threads = load i64, ptr %threads.at
  %end = add i64 %own, %threads
  %twice = add i64 %own, %own
  br label %ask
ask:
  %which = phi i64 [1, %entry], [2, %wake]
  %follower = add i64 %twice, %which
  %wanted = icmp ult i64 %follower, %threads
  br i1 %wanted, label %wake, label %look
wake:
  %its = getelementptr %WorkerSlot, ptr %slots, i64 %follower
  call void @wake(ptr %its)
  %both = icmp eq i64 %which, 2
  br i1 %both, label %look, label %ask
look:
  %iteration = phi i64 [%own, %ask], [%own, %wake], [%next, %onward]
  %number = urem i64 %iteration, %threads
  %slot = getelementptr %WorkerSlot, ptr %slots, i64 %number
  %counter = {_field("counter", "%slot")}
  %stop.at = {_field("stop", "%slot")}
  %first = load atomic i64, ptr %counter monotonic, align 8
  %stop = load i64, ptr %stop.at
  %left = icmp slt i64 %first, %stop
  br i1 %left, label %take, label %onward
take:
  call void @take(ptr %step, ptr %counter, i64 %stop)
  br label %onward
onward:
  %next = add i64 %iteration, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %look, label %done
done:
  ret void
}}

define void @serve(ptr %slot) {{
entry:
  %own.at = {_field("number", "%slot")}
  %own = load i64, ptr %own.at
  %back = sub i64 0, %own
  %slots = getelementptr %WorkerSlot, ptr %slot, i64 %back
  %ticket = {_field("ticket", "%slot")}
  %step.at = {_field("step", "%slot")}
  br label %idle
idle:
  call void @wait(ptr %slot, ptr %ticket, i64 {_IDLE})
  %answer = cmpxchg ptr %ticket, i64 {_INVITED}, i64 {_WORKING} seq_cst seq_cst
  %in_time = extractvalue {{ i64, i1 }} %answer, 1
  br i1 %in_time, label %work, label %idle
work:
  %step = load ptr, ptr %step.at
  call void @work(ptr %slots, i64 %own, ptr %step)
  store atomic i64 {_IDLE}, ptr %ticket seq_cst, align 8
  call void @wake(ptr %slots)
  br label %idle
}}

define internal void @share(ptr %slots, ptr %step, i64 %tasks, i64 %threads) {{
entry:
  br label %deal
deal:
  %d = phi i64 [0, %entry], [%d.next, %deal]
  %start = phi i64 [0, %entry], [%stop, %deal]
  %d.next = add i64 %d, 1
  %scaled = mul i64 %tasks, %d.next
  %stop = udiv i64 %scaled, %threads
  %dealt = getelementptr %WorkerSlot, ptr %slots, i64 %d
  %counter = {_field("counter", "%dealt")}
  %stop.at = {_field("stop", "%dealt")}
  %step.at = {_field("step", "%dealt")}
  store i64 %start, ptr %counter
  store i64 %stop, ptr %stop.at
  store ptr %step, ptr %step.at
  %d.more = icmp ult i64 %d.next, %threads
  br i1 %d.more, label %deal, label %invite
invite:  ; from the last, so that a worker is invited before the one that wakes it
  %i = phi i64 [%threads, %deal], [%i.next, %invite]
  %i.next = sub i64 %i, 1
  %invited = getelementptr %WorkerSlot, ptr %slots, i64 %i.next
  %invitation = {_field("ticket", "%invited")}
  store atomic i64 {_INVITED}, ptr %invitation seq_cst, align 8
  %i.more = icmp ugt i64 %i.next, 1
  br i1 %i.more, label %invite, label %work
work:
  call void @work(ptr %slots, i64 0, ptr %step)
  br label %collect
collect:
  %c = phi i64 [1, %work], [%c, %wait], [%c.next, %onward]
  %collected = getelementptr %WorkerSlot, ptr %slots, i64 %c
  %ticket = {_field("ticket", "%collected")}
  %answer = cmpxchg ptr %ticket, i64 {_INVITED}, i64 {_IDLE} seq_cst seq_cst
  %was = extractvalue {{ i64, i1 }} %answer, 0
  %working = icmp eq i64 %was, {_WORKING}
  br i1 %working, label %wait, label %onward
wait:
  call void @wait(ptr %slots, ptr %ticket, i64 {_WORKING})
  br label %collect
onward:
  %c.next = add i64 %c, 1
  %c.more = icmp ult i64 %c.next, %threads
  br i1 %c.more, label %collect, label %done
done:
  ret void
}}

define void @run(ptr %slots, ptr %steps, i64 %count) {{
entry:
  %counter = alloca i64
  %taken = {_field("ticket", "%slots")}
  br label %begin
begin:
  %number = phi i64 [0, %entry], [%next, %onward]
  %step = getelementptr %Step, ptr %steps, i64 %number
  %tasks.at = {_field("tasks", "%step")}
  %threads.at = {_field("threads", "%step")}
  %tasks = load i64, ptr %tasks.at
  %threads = load i64, ptr %threads.at
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %claim, label %alone
claim:
  %answer = cmpxchg ptr %taken, i64 {_IDLE}, i64 {_WORKING} seq_cst seq_cst
  %free = extractvalue {{ i64, i1 }} %answer, 1
  br i1 %free, label %share, label %alone
share:
  call void @share(ptr %slots, ptr %step, i64 %tasks, i64 %threads)
  store atomic i64 {_IDLE}, ptr %taken release, align 8
  br label %onward
alone:
  store i64 0, ptr %counter
  call void @take(ptr %step, ptr %counter, i64 %tasks)
  br label %onward
onward:
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %begin, label %done
done:
  ret void
}}
"""


def _held_lock() -> int:
    """One of Python's, which any thread may release, and which needs no GIL."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return int(lock)


def _start_thread(function: int, argument: int) -> None:
    """One of the system's, if it has any left. `threading` may have been patched to give greenlets, or small stacks."""
    start = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
    start(("PyThread_start_new_thread", ctypes.pythonapi))(function, argument)


def _binary(compiler: LlvmCompiler) -> bytes:
    disk, name = support_on_disk(get_config()), DiskCache.name(compiler.fingerprint, source := _source())
    if disk is None or (binary := disk.read(name)) is None:
        binary = compiler.compile(source)
        if disk:
            disk.write(name, binary)
    return binary


class _ThreadPool:
    def __init__(self) -> None:
        self._compiler = LlvmCompiler().tuned(Tuning(level=0))
        self._library = self._compiler.link(_binary(self._compiler), ["run", "serve"])
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(self._library["run"])
        self._room = (_WorkerSlot * (_SLOTS + 1))()
        self._slots = (_WorkerSlot * _SLOTS).from_buffer(
            self._room, -ctypes.addressof(self._room) % ctypes.sizeof(_WorkerSlot)
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Workers use its code and slots until the process is gone.
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        ctypes.memset(self._slots, 0, ctypes.sizeof(self._slots))
        self._slots[0].lock, self._filled, self._filling = _held_lock(), 1, threading.Lock()

    def _fill_slots(self, threads: int) -> None:
        """The tasks of a slot that stays empty are taken by the others."""
        with self._filling:
            while (number := self._filled) < threads:
                slot = self._slots[number]
                slot.lock, slot.number, self._filled = _held_lock(), number, number + 1
                _start_thread(self._library["serve"], ctypes.addressof(slot))

    def prepare(self, steps: Sequence[Step]) -> Callable[[], None]:
        table, threads = (Step * len(steps))(*steps), max(step.threads for step in steps)
        slots, count = ctypes.addressof(self._slots), len(steps)

        def run() -> None:
            if self._filled < threads:
                self._fill_slots(threads)
            self._run(slots, table, count)

        return run


_pool = cache(_ThreadPool)


def entry(threads: int) -> tuple[int, int]:
    """For native code that shares its work among so many threads: the addresses of `run`, and of the slots."""
    pool = _pool()
    pool._fill_slots(min(threads, _SLOTS))
    return pool._library["run"], ctypes.addressof(pool._slots)


def step(function: int, arguments: int, tasks: int, threads: int) -> Step:
    return Step(function, arguments, tasks, min(tasks, threads, _SLOTS))


def prepare(steps: Sequence[Step]) -> Callable[[], None]:
    """Return a function that runs the steps in order. No worker is still inside a step when that returns."""
    return _pool().prepare(steps)
