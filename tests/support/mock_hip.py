"""A HIP library with two cards, called through C function pointers as the real one is.

Device memory is the host's, and kernels run at once in the emulator, on what the argument block holds.
It refuses an address outside an allocation, and a stream, event or module of a card that is not current.
"""

import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np

from fuseline.backends.hip import api

from support.emulator import Threads
from support.hip_headers import DESCRIBERS

CARDS = [("Mock MI210", "gfx90a:sramecc+:xnack-", 64, "0000:3B:00.0"), ("Mock RX 6800", "gfx1030", 32, "0000:5e:00.0")]
INVALID, OUT_OF_MEMORY, NOT_READY, ILLEGAL_ADDRESS = 1, 2, 600, 700
NAMES = {INVALID: b"hipErrorInvalidValue", ILLEGAL_ADDRESS: b"hipErrorIllegalAddress"}


def _write(address, text):
    ctypes.memmove(address, text + b"\0", len(text) + 1)


def _bytes(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class Current(threading.local):
    device = 0


class MockHip:
    """A function fails with the status that `failing` has for it. A rule that a caller breaks goes to `faults`."""

    def __init__(self, version):
        self.version, self.cards, self.peers, self.room = version, CARDS, True, 1 << 30
        self.current, self.numbers, self.objects, self.blocks = Current(), itertools.count(1 << 40), {}, {}
        self.kernels, self.failing, self.calls, self.faults, self.connected = {}, {}, [], [], set()
        self.priorities = []  # of each launch's stream
        self.library = SimpleNamespace(_name="libamdhip64.so")
        for name in api.RUNTIME | api.COMPILER:
            if name != "hipGetDevicePropertiesR0600" or version >= 60_000_000:
                setattr(
                    self.library, name, ctypes.CFUNCTYPE(ctypes.c_int, *api.argument_types(name))(self._entry(name))
                )
        for name in DESCRIBERS:
            setattr(self.library, name, lambda status: NAMES[status])

    def _entry(self, name):
        def entry(*args):
            self.calls.append(name)
            try:
                return self.failing.get(name) or getattr(self, name)(*args) or 0
            except Exception as fault:
                self.faults.append((name, fault))
                return INVALID

        return entry

    def _make(self, out, kind, value=None):
        out[0] = number = next(self.numbers)
        self.objects[number] = kind, self.current.device, value

    def _get(self, handle, kind):
        assert self.objects[handle][:2] == (kind, self.current.device)
        return self.objects[handle][2]

    def _drop(self, handle, kind):
        self._get(handle, kind)
        del self.objects[handle]

    def _rest(self, address, device=None):
        """The bytes from there to the end of a card's allocation."""
        start = max(start for start in self.blocks if start <= address)
        owner, block = self.blocks[start]
        assert owner in (self.current.device if device is None else device, "mapped") and address < start + block.size
        return block[address - start :]

    def hipRuntimeGetVersion(self, out):
        out[0] = self.version

    def hipGetDeviceCount(self, out):
        out[0] = len(self.cards)
        return 0 if self.cards else 100

    def hipDeviceGet(self, out, index):
        out[0] = index

    def hipDeviceGetName(self, name, length, device):
        _write(name, self.cards[device][0].encode())

    def hipDeviceGetPCIBusId(self, place, length, device):
        _write(place, self.cards[device][3].encode())

    def hipDeviceGetAttribute(self, out, which, device):
        told = {8: 1, 9: 1, 16: 0, 19: 8 << 20, 24: 1, 56: 1024, 57: 2048, 63: 2, 74: 64 << 10}
        told[87] = self.cards[device][2]
        out[0] = told.get(which, 0)
        return 0 if which in told else INVALID

    def hipDeviceTotalMem(self, out, device):
        out[0] = 1 << 33

    def hipGetDeviceProperties(self, properties, device):
        _write(properties + 396, self.cards[device][1].encode())

    def hipGetDevicePropertiesR0600(self, properties, device):
        _write(properties + 1160, self.cards[device][1].encode())

    def hipGetDevice(self, out):
        out[0] = self.current.device

    def hipSetDevice(self, device):
        self.current.device = device

    def hipDeviceSynchronize(self):
        pass

    def _allocate(self, out, nbytes, owner):
        whole = np.full(nbytes + 256, 0xEE, np.uint8)
        block = whole[-whole.ctypes.data % 256 :][:nbytes]
        out[0], self.blocks[block.ctypes.data] = block.ctypes.data, (owner, block)

    def hipMalloc(self, out, nbytes):
        return OUT_OF_MEMORY if nbytes > self.room else self._allocate(out, nbytes, self.current.device)

    def hipHostMalloc(self, out, nbytes, flags):
        self._allocate(out, nbytes, {0: "host", 2: "mapped"}[flags])

    def hipMallocManaged(self, out, nbytes, flags):
        assert flags == 1
        return self.hipMalloc(out, nbytes)

    def hipHostGetDevicePointer(self, out, address, flags):
        assert self.blocks[address][0] == "mapped" and not flags
        out[0] = address

    def hipMemGetInfo(self, free, total):
        free[0], total[0] = self.room, 1 << 33

    def hipFree(self, address):
        assert self.blocks.pop(address)[0] == self.current.device

    def hipHostFree(self, address):
        assert self.blocks.pop(address)[0] in ("host", "mapped")

    def hipMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._get(stream, "stream")
        self._rest(target)[:nbytes] = _bytes(source, nbytes)

    def hipMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._get(stream, "stream")
        _bytes(target, nbytes)[:] = self._rest(source)[:nbytes]

    def hipDeviceCanAccessPeer(self, out, device, peer):
        out[0] = self.peers and device != peer

    def hipDeviceEnablePeerAccess(self, peer, flags):
        assert self.peers and peer != self.current.device and not flags
        self.connected.add((self.current.device, peer))

    def hipMemcpyPeerAsync(self, target, device, source, peer, nbytes, stream):
        self._get(stream, "stream")
        assert device == peer or (device, peer) in self.connected
        self._rest(target, device)[:nbytes] = self._rest(source, peer)[:nbytes]

    def hipModuleLoadData(self, out, image):
        architecture, source = ctypes.string_at(image).decode().split("\n", 1)
        assert architecture == f"--offload-arch={self.cards[self.current.device][1]}"
        self._make(out, "module", self.kernels[source])

    def hipModuleUnload(self, module):
        self._drop(module, "module")

    def hipModuleGetFunction(self, out, module, name):
        (function,) = [f for f in self._get(module, "module").functions if f.name == name.decode()]
        self._make(out, "function", (module, function))

    def _bind(self, handle, grid, group, shared, parameters, extra):
        """A launch, with its own copy of the arguments."""
        module, function = self._get(handle, "function")
        assert (*grid[1:], *group, shared, extra) == (1, 1, function.threads, 1, 1, 0, None)
        kernel = self._get(module, "module")
        types = [kernel.index.dtype] * kernel.sizes + ["u8"] * len(kernel.buffers) + [t.dtype for t in kernel.scalars]
        slots = _bytes(ctypes.c_void_p.from_address(parameters).value, 8 * len(types)).reshape(-1, 8)
        values, end = [slot.view(type)[0] for slot, type in zip(slots, types, strict=True)], len(kernel.buffers)
        sizes, rest, groups = values[: kernel.sizes], values[kernel.sizes :], np.arange(grid[0])

        @np.errstate(all="ignore")
        def run():
            self._get(module, "module")
            Threads(function, groups, sizes, [self._rest(int(a)) for a in rest[:end]], rest[end:]).run(function.body)

        return run

    def hipModuleLaunchKernel(self, function, *args):
        shared, stream, parameters, extra = args[6:]
        self.priorities.append(self._get(stream, "stream"))
        self._bind(function, args[:3], args[3:6], shared, parameters, extra)()

    def hipStreamCreateWithFlags(self, out, flags):
        self._make(out, "stream", 0)

    def hipStreamCreateWithPriority(self, out, flags, priority):
        self._make(out, "stream", max(priority, -1))

    def hipEventCreateWithFlags(self, out, flags):
        self._make(out, "event", flags)

    def hipStreamDestroy(self, stream):
        self._drop(stream, "stream")

    def hipEventDestroy(self, event):
        self._drop(event, "event")

    def hipEventRecord(self, event, stream):
        self._get(event, "event"), self._get(stream, "stream")

    def hipStreamWaitEvent(self, stream, event, flags):
        self._get(event, "event"), self._get(stream, "stream")

    def hipEventQuery(self, event):
        self._get(event, "event")

    hipEventSynchronize = hipEventQuery

    def hipEventElapsedTime(self, out, start, stop):
        assert self._get(start, "event") == self._get(stop, "event") == 0
        out[0] = 250

    def _node(self, node):
        return self._bind(node.func, node.gridDim, node.blockDim, node.sharedMemBytes, node.kernelParams, node.extra)

    def hipGraphCreate(self, out, flags):
        self._make(out, "graph", {})

    def hipGraphAddKernelNode(self, out, graph, after, count, parameters):
        nodes = self._get(graph, "graph")
        assert [after[n] for n in range(count)] == list(nodes)[-1:]
        self._make(out, "node")
        nodes[out[0]] = self._node(parameters[0])

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        self._make(out, "instance", dict(self._get(graph, "graph")))

    def hipGraphExecKernelNodeSetParams(self, instance, node, parameters):
        assert node in self._get(instance, "instance")
        self._get(instance, "instance")[node] = self._node(parameters[0])

    def hipGraphLaunch(self, instance, stream):
        self._get(stream, "stream")
        for run in self._get(instance, "instance").values():
            run()

    def hipGraphExecDestroy(self, instance):
        self._drop(instance, "instance")

    def hipGraphDestroy(self, graph):
        self._drop(graph, "graph")

    def hiprtcCreateProgram(self, out, source, name, headers, contents, names):
        self._make(out, "program", [source])

    def hiprtcCompileProgram(self, program, count, options):
        self.objects[program][2].insert(0, options[0])

    def hiprtcGetCodeSize(self, program, out):
        out[0] = len(b"\n".join(self.objects[program][2])) + 1

    def hiprtcGetCode(self, program, code):
        _write(code, b"\n".join(self.objects[program][2]))

    def hiprtcDestroyProgram(self, program):
        del self.objects[program[0]]
