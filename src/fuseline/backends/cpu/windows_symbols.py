"""Find the functions that an ELF object calls, on Windows.

LLVM would take each from whichever library was loaded last. But `msvcrt.dll` and `ntdll.dll` have a `pow`, a `sin` and
more of their own, and compiled code must get the bits that Python and NumPy get from the Universal C Runtime.
"""

import ctypes
import struct
from functools import cache

import llvmlite.binding as llvm

_SYMBOL = struct.Struct("<I2xH16x")  # Of an Elf64_Sym, the offset of its name and its section, which is 0 if undefined.
_EXPORTED_AS = {"hypotf": "_hypotf"}  # Microsoft's header defines the standard name inline.


@cache
def _address(name: str) -> int:
    for library in (ctypes.pythonapi, ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")):  # The last has `__chkstk`.
        if function := getattr(library, _EXPORTED_AS.get(name, name), None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise RuntimeError(f"neither Python nor the C runtime has the function {name}")


def imports(binary: bytes) -> dict[str, int]:
    """The address of each symbol that the object uses and does not define."""
    with llvm.ObjectFileRef.from_data(binary) as file:
        tables = {each.name(): each.data() for each in file.sections() if each.name() in (b".symtab", b".strtab")}
    starts = [start for start, section in _SYMBOL.iter_unpack(tables[b".symtab"]) if start and not section]
    names = [tables[b".strtab"][start:].partition(b"\0")[0].decode() for start in starts]
    return {name: _address(name) for name in names}
