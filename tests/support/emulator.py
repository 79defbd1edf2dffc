"""A back end that runs the GPU templates' loop IR in NumPy, so that they are tested where there is no GPU.

It refuses any access that is out of bounds or misaligned, hands out memory full of rubbish, and runs the
groups of a launch in batches from last to first, which exposes a kernel that depends on their order.
Its streams run only when the host waits, in a random legal order, and it poisons memory that is freed.
Every kernel's CUDA source also goes to NVRTC, through `nvrtc_backlog`. The CUDA back end's own code for FFTs,
linear algebra and convolutions runs on it, against mocks of the libraries.
"""

import contextlib
import functools
import random
import threading
import weakref
from collections import deque
from dataclasses import replace

import numpy as np

from fuseline.backends import protocol
from fuseline.backends.descriptions import dtype_names
from fuseline.backends.protocol import Backend, DeviceInfo, Memory
from fuseline.codegen import ir
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.printers.cuda import print_cuda
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View, matrix_layout
from fuseline.graph.ops.scalar import F64
from fuseline.runtime.memory.transfers import as_bytes

from support import nvrtc_backlog
from support.emulated_driver import Driver
from support.interpreter import Threads


class Program:
    def __init__(self, kernel, device):
        self.kernel, self.device = kernel, device

    def prepare(self, groups, sizes):
        def run(buffers, scalars):
            assert (len(buffers), len(sizes)) == (len(self.kernel.buffers), self.kernel.sizes)
            for function, count in zip(self.kernel.functions, groups, strict=True):
                batches = 1 if function.name in ("persistent", "iterations") else max(min(count, 2), count // 256)
                for batch in np.array_split(np.arange(count), batches)[::-1]:
                    (threads := Threads(function, batch, sizes, buffers, scalars, self.device.block_at)).run(
                        function.body
                    )
                    if threads.races:
                        threads.races.check()

        return self.device.launcher(run, seconds=sum(groups) * 1e-7)


class Compiler(protocol.Compiler):
    def __init__(self, as_cuda, lacks):
        self.as_cuda, self.lacks = as_cuda, set(lacks)

    @property
    def fingerprint(self):
        return f"emulated {self.as_cuda} {self.tuning}"

    def source(self, kernel):
        for type in ir.types_in(kernel) & self.lacks:
            raise UnsupportedByDevice(type.dtype.name)
        return print_cuda(kernel)

    def compile(self, source):
        if self.as_cuda:
            nvrtc_backlog.add(source, self.tuning)
        return source.encode()


class _Private(Memory):
    """Memory that the runtime must not address."""

    __slots__ = ("hidden",)


class Stream(deque):
    """Events and work that are still to come."""

    urgent = False
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __int__(self):
        return id(self)


class Event:
    done = polled = False
    time = None


class Graph:
    def __init__(self, device, origin, nodes):
        self.device, self.origin, self.nodes = device, origin, nodes

    def update(self, launch, buffers, scalars):
        assert launch.updatable
        (node,) = [node for node in self.nodes if node[1] == "launch" and node[2] is launch]
        node[3:] = list(buffers), list(scalars)

    def launch(self, stream):
        self.device.graph_launches += 1
        events = {}
        for on, action, what, *rest in self.nodes:
            on = stream if on is self.origin else on
            if action == "record":
                events[what] = self.device.record(on)
            elif action == "record_timed":
                self.device.record_timed(on, what)
            elif action == "wait":
                self.device.wait(on, events[what])
            else:
                what(*rest, on)


class Emulator(Backend):
    priorities = timing_in_graphs = True
    now = 0.0  # Its clock moves only with its work.

    def __init__(self, index, lacks=(), **figures):
        """`figures` are the target's. It refuses kernels with the types in `lacks`."""
        facts = {"name": "emulator", "vendor": "fuseline", "kind": "software", "multiprocessors": 2}
        self.info = DeviceInfo(platform="cpu", index=index, total_memory=1 << 33, unified_memory=True, **facts)
        self.info = replace(self.info, dtypes=dtype_names(float64=F64 not in lacks))
        # A small device, so that small arrays reach the schedules for a full one.
        usual = {"lanes": 32, "threads": 4096, "long_row": 1 << 14, "many_rows": 4}
        self.target = Target(simt=True, **usual | figures)
        self.compiler, self.random, self.lock = Compiler(not figures, lacks), random.Random(0), threading.RLock()
        self.streams, self.pinned, self.captured, self.next_address = [], {}, None, 1 << 20
        self.has_routines = self.has_convolutions = self.target.blas
        self.blocks = weakref.WeakValueDictionary()
        self.driver, self.cooperating_groups = None if figures else Driver(self), 3
        self.can_capture, self.graph_launches, self.history = True, 0, deque(maxlen=1000)

    def active(self):
        return contextlib.nullcontext()

    def allocate(self, nbytes):
        memory = _Private(self.next_address, nbytes)
        memory.hidden = self.blocks[memory.handle] = np.full(nbytes, 0xEE, np.uint8)
        self.next_address += nbytes - nbytes % 256 + 512
        return memory

    def allocate_pinned(self, nbytes):
        host = np.full(nbytes, 0xEE, np.uint8)
        self.pinned[id(host)] = host
        return Memory(host.ctypes.data, nbytes, host)

    def allocate_visible(self, nbytes, kind):
        if kind == "pinned":
            return self.allocate_pinned(nbytes)
        memory = self.allocate(nbytes)
        memory.host = self.pinned[id(memory.hidden)] = memory.hidden
        return memory

    def free(self, memory):
        (memory.hidden if memory.host is None else self.pinned.pop(id(memory.host)))[:] = 0xDD

    def part(self, memory, start, nbytes):
        assert start >= 0 and start + nbytes <= memory.nbytes
        part = _Private(memory.handle + start, nbytes)
        part.hidden = memory.hidden[start : start + nbytes]
        return part

    def _copy(self, kind, host, stream, work):
        """As with CUDA, a copy to or from ordinary memory is over when its call returns."""
        pinned = id(host.base) in self.pinned
        self.history.append((kind, stream, pinned))
        stream.extend([work, functools.partial(self._spend, host.nbytes * 1e-10)])
        if not pinned:
            self.finish(self.record(stream))

    def upload(self, host, memory, stream):
        self._copy("upload", host, stream, lambda: np.copyto(memory.hidden[: host.nbytes], as_bytes(host)))

    def download(self, memory, host, stream):
        self._copy("download", host, stream, lambda: np.copyto(as_bytes(host), memory.hidden[: host.nbytes]))

    def copy_from_peer(self, peer, source, memory, nbytes, stream):
        if isinstance(peer, Emulator):
            stream.append(lambda: np.copyto(memory.hidden[:nbytes], source.hidden[:nbytes]))
        return isinstance(peer, Emulator)

    def load(self, kernel, binary):
        return Program(kernel, self)

    def launcher(self, run, updatable=True, seconds=1e-6):
        def launch(buffers, scalars, stream):
            if self.captured is not None:
                return self.captured.append([stream, "launch", itself(), list(buffers), list(scalars)])
            self.history.append(("launch", stream, None))
            stream.append(functools.partial(run, [getattr(x, "hidden", x) for x in buffers], list(scalars)))
            stream.append(functools.partial(self._spend, seconds))

        launch.updatable, itself = updatable, weakref.ref(launch)  # With no cycle, its program goes when it does.
        return launch

    def prepare_product(self, product):
        left, right, bias, relu, _ = product
        assert matrix_layout(left) and matrix_layout(right)
        out = View.dense((*left.shape[:2], right.shape[2]), left.dtype)

        def run(buffers, scalars):
            result = left.on(buffers[0]) @ right.on(buffers[1])
            result += View.dense(out.shape[2:], out.dtype).on(buffers[2]) if bias else result.dtype.type(0)
            assert not any(np.shares_memory(buffers[2 + bias], other) for other in buffers[: 2 + bias])
            out.on(buffers[2 + bias])[...], buffers[-1][:512] = np.maximum(result, 0) if relu else result, 1

        return self.launcher(run, updatable=False), 512

    def block_at(self, address):
        start = max(start for start in list(self.blocks) if start <= address)
        return start, self.blocks[start]

    def bytes_at(self, address, nbytes):
        start, block = self.block_at(address)
        assert address + nbytes <= start + len(block)
        return block[address - start :][:nbytes]

    def native_calls(self):
        return self.driver and self.driver.addresses

    def native_handle(self, stream_or_program):
        return self.driver.handle_of(stream_or_program)

    @functools.cached_property
    def libraries(self):
        from support.mock_libraries import Libraries

        return Libraries(self)

    @functools.cached_property
    def _convolutions(self):
        from support.mock_cudnn import Cudnn

        return Cudnn(self).convolutions

    def prepare_routine(self, routine):
        if routine.name.startswith("convolution"):
            return self._convolutions.prepare(routine)
        return (self.libraries.fourier if routine.name == "fourier" else self.libraries.solver).prepare(routine)

    def stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def urgent_stream(self):
        self.stream().urgent = True
        return self.streams[-1]

    def release_streams(self, streams):
        """Work that is given to one of them later never runs."""
        assert not any(streams)
        self.streams = [stream for stream in self.streams if stream not in streams]

    def record(self, stream):
        event = Event()
        if self.captured is not None and threading.get_ident() == self.capturer:
            self.captured.append([stream, "record", event])
        else:
            stream.append(lambda: setattr(event, "done", True))
        return event

    def _spend(self, seconds):
        self.now += seconds

    def record_timed(self, stream, event=None):
        event = event or Event()
        event.done, event.time = False, None
        stream.append(lambda: vars(event).update(done=True, time=self.now))
        return event

    def record_timed_in_graph(self, stream):
        self.captured.append([stream, "record_timed", event := Event()])
        return event

    def elapsed(self, start, stop):
        return stop.time - start.time

    def wait(self, stream, event):
        if self.captured is not None and threading.get_ident() == self.capturer:
            self.captured.append([stream, "wait", event])
        else:
            stream.append(event)

    def done(self, event):
        return event.done

    def poll(self, event):
        """The second time, it is done."""
        if event.polled:
            self.finish(event)
        event.polled = True
        return event.done

    @np.errstate(all="ignore")
    def finish(self, event):
        with self.lock:
            if self.driver and self.driver.errors:
                raise self.driver.errors.pop()
            while not event.done:
                ready = [s for s in self.streams if s and (not isinstance(s[0], Event) or s[0].done)]
                stream = self.random.choice(ready)
                # It stays with one stream for a while, so that one can get far ahead of the others.
                for _ in range(self.random.choice([1, 1, 50])):
                    if stream and not event.done and (not isinstance(stream[0], Event) or stream[0].done):
                        step = stream.popleft()
                        isinstance(step, Event) or step()

    def capture(self, stream, issue):
        self.capturer, self.captured = threading.get_ident(), []
        try:
            issue()
            return Graph(self, stream, self.captured) if self.can_capture else None
        finally:
            self.captured = None
