"""The emulator's functions for native code, which take what CUDA's do."""

import ctypes
import weakref

import numpy as np

from fuseline.backends.arguments import ArgumentLayout

_WORD, _COUNT = ctypes.c_uint64, ctypes.c_uint32


def _host(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


class Driver:
    """An error cannot pass through native code, so the emulator raises it when something next waits."""

    def __init__(self, device):
        self.device, self.errors, self.launched = device, [], set()
        self._known = weakref.WeakValueDictionary()
        launch = [_WORD, *[_COUNT] * 7, _WORD, _WORD]
        functions = [(self._nothing, [_WORD])] * 2 + [(self._launch, launch), (self._cooperate, launch)]
        functions += [(self._upload, [_WORD] * 4), (self._download, [_WORD] * 4), (self._wait, [_WORD])]
        self._functions = [ctypes.CFUNCTYPE(ctypes.c_int, *types)(self._guarded(f)) for f, types in functions]
        self.addresses = [*(ctypes.cast(each, ctypes.c_void_p).value for each in self._functions), 1]

    def handle_of(self, stream_or_program):
        self._known[id(stream_or_program)] = stream_or_program
        return id(stream_or_program)

    def _guarded(self, function):
        def call(*args):
            try:
                return function(*args) or 0
            except BaseException as error:
                self.errors.append(error)
                return 1

        return call

    def _nothing(self, context):
        pass

    def _launch(self, program, groups, *rest, cooperates=False):
        program, (threads, _, _, _, stream, arguments) = self._known[program], rest[2:]
        (function,), layout, count = (
            program.kernel.functions,
            ArgumentLayout(program.kernel),
            len(program.kernel.buffers),
        )
        assert threads == function.threads and (cooperates or groups == 1 or function.name != "persistent")
        words = layout.changing.unpack(_host(_WORD.from_address(arguments).value, layout.changing.size))
        self.launched.add(function.name)
        program.prepare([groups], ())(words[:count], words[count:], self._known[stream])

    def _cooperate(self, program, groups, *rest):
        too_many = groups > self.device.cooperating_groups
        return 720 if too_many else self._launch(program, groups, *rest, cooperates=True)

    def _upload(self, address, host, nbytes, stream):
        values = _host(host, nbytes).copy()
        self._known[stream].append(lambda: np.copyto(self.device.bytes_at(address, nbytes), values))

    def _download(self, host, address, nbytes, stream):
        self._wait(stream)
        _host(host, nbytes)[:] = self.device.bytes_at(address, nbytes)

    def _wait(self, stream):
        self.device.finish(self.device.record(self._known[stream]))
