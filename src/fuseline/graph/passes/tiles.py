"""Cut a kernel whose arrays do not fit on the device into tiles that each need only a window of every array.

Extents and offsets are arguments, so a tile is the same spec with other sizes. If a reduced axis is cut,
each tile leaves its partial results in an array, and a second phase reduces that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuseline.graph.ir.view import Shape, dense_strides
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.passes.spec import UNIT, Address, Instruction, Output, Spec

_ALIGNED = 64  # elements; windows and tiles start at multiples of this, so that packed loads stay aligned
_MAX_TILES = 1 << 16


class Window(NamedTuple):
    """Elements `start` to `stop` of a buffer. Those from `first` on are the tile's own."""

    buffer: int
    start: int
    first: int
    stop: int
    read: bool
    written: bool


class Tile(NamedTuple):
    sizes: Shape
    windows: tuple[Window, ...]


class Tiling(NamedTuple):
    phases: Sequence[tuple[Spec, Sequence[Tile]]]
    origins: Sequence[int]  # for the phases' first buffers, which of the kernel's own each is a window on
    partials: Sequence[tuple[DType, int]]  # the buffers after those, with their lengths


def _accesses(spec: Spec) -> Iterator[tuple[int, Address, bool, bool]]:
    """Each buffer and address, whether it is a store, and whether an offset is added in the kernel."""
    for kind, _, _, detail in spec.instructions:
        if kind in ("load", "gather"):
            yield detail[0], detail[1], False, kind == "gather"
    for output in spec.outputs:
        yield output.buffer, output.address, True, output.combine is not None


def _strides(address: Address, sizes: Sequence[int]) -> list[tuple[int, int]]:
    return [(axis, 1 if stride == UNIT else sizes[stride]) for axis, stride in address.strides]


def _tile(spec: Spec, sizes: Shape, lengths: Shape, starts: Shape, shape: Shape, worst: bool = False) -> Tile:
    """With `worst`, windows are as large as they can be in any tile, and lie nowhere in particular."""
    moved = [min(extent, total - start) for extent, total, start in zip(shape, sizes, starts, strict=False)]
    moved += sizes[len(shape) :]
    addresses = [i.detail for i in spec.instructions if i.kind == "position"] + [a for _, a, _, _ in _accesses(spec)]
    for address in addresses:
        moved[address.offset] += sum(s * starts[axis] for axis, s in _strides(address, sizes) if axis < len(starts))
    for kind, _, _, detail in spec.instructions:
        if kind == "inside" and detail[0] < len(starts):
            moved[detail[1]] -= starts[detail[0]]

    windows: dict[int, Window] = {}
    for buffer, address, stores, indirect in _accesses(spec):
        reaches = [stride * (moved[axis] - 1) for axis, stride in _strides(address, sizes)]
        low, high = (moved[address.offset] + sum(map(pick, reaches, itertools.repeat(0))) for pick in (min, max))
        if indirect or (worst and high - low >= lengths[buffer]):
            low, high = 0, lengths[buffer]
        elif worst:
            high += 1
        else:  # A load that is masked off may point outside.
            low = min(max(low, 0), lengths[buffer] - 1)
            high = max(min(high + 1, lengths[buffer]), low + 1)
        # What a store skips must come back unchanged, so it is read first.
        gaps = indirect or high - low != math.prod(moved[axis] for axis, _ in address.strides)
        if earlier := windows.get(buffer):
            low, high = min(low, earlier.first), max(high, earlier.stop)
        windows[buffer] = Window(buffer, low - low % _ALIGNED, low, high, not stores or gaps, stores)
    for buffer, address, _, _ in _accesses(spec):
        moved[address.offset] -= windows[buffer].start
    return Tile(tuple(moved), tuple(windows.values()))


def window_bytes(spec: Spec, tile: Tile) -> list[int]:
    return [(window.stop - window.start) * spec.buffers[window.buffer].itemsize for window in tile.windows]


def _tile_shape(spec: Spec, sizes: Shape, lengths: Shape, room: int) -> Shape | None:
    """Cut the axes with the longest strides first, so that windows are dense."""
    shape = list(sizes[: spec.outer + spec.reduced])
    reach = dict.fromkeys(range(len(shape)), 0)
    for buffer, address, _, _ in _accesses(spec):
        for axis, stride in _strides(address, sizes):
            if axis in reach:
                reach[axis] = max(reach[axis], abs(stride) * spec.buffers[buffer].itemsize)

    def fits() -> bool:
        return sum(window_bytes(spec, _tile(spec, sizes, lengths, (0,) * len(shape), tuple(shape), True))) <= room

    for axis in sorted(reach, key=lambda axis: -reach[axis]):
        while not fits() and shape[axis] > 1:
            half = -(-shape[axis] // 2)
            shape[axis] = half + -half % _ALIGNED if half > 4 * _ALIGNED else half
    return tuple(shape) if fits() else None


def _corners(sizes: Shape, shape: Shape) -> list[Shape] | None:
    ranges = [range(0, total, extent) for total, extent in zip(sizes, shape, strict=False)]
    return list(itertools.product(*ranges)) if math.prod(map(len, ranges)) <= _MAX_TILES else None


def _writes_apart(tiles: Sequence[Tile]) -> bool:
    written = sorted((w.buffer, w.first, w.stop) for tile in tiles for w in tile.windows if w.written)
    return all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(written))


def _pruned(spec: Spec, instructions: Sequence[Instruction], outputs: Sequence[Output]) -> Spec:
    """With only the instructions that the outputs need, each after its arguments."""
    numbers: dict[int, int] = {}
    kept: list[Instruction] = []
    waiting = [arg for output in outputs for arg in output.args]
    while waiting:
        instruction = instructions[waiting[-1]]
        if missing := [arg for arg in instruction.args if arg not in numbers]:
            waiting += missing
        elif numbers.setdefault(waiting.pop(), len(kept)) == len(kept):
            kept.append(instruction._replace(args=tuple(numbers[arg] for arg in instruction.args)))
    renumbered = (output._replace(args=tuple(numbers[arg] for arg in output.args)) for output in outputs)
    return spec._replace(instructions=tuple(kept), outputs=tuple(renumbered))


def _in_two_phases(spec: Spec, sizes: Shape, lengths: Shape, shape: Shape, room: int) -> Tiling | None:
    axes, corners = spec.reduced_axes, _corners(sizes, shape)
    along = [output for output in spec.outputs if any(axis in axes for axis, _ in output.address.strides)]
    reductions = [n for n, i in enumerate(spec.instructions) if i.kind == "reduce" and i.detail[1] == axes]
    inputs = [Output(0, Address(0, ()), spec.instructions[number].args, None) for number in reductions]
    early = _pruned(spec, spec.instructions, along + inputs).instructions
    if corners is None or any(i.kind == "reduce" and i.detail[1] == axes for i in early):
        return None  # A row that takes several passes cannot be cut.

    chunks = {corner: number for number, corner in enumerate(dict.fromkeys(c[spec.outer :] for c in corners))}
    rows = math.prod(sizes[: spec.outer])
    extended = [*sizes, rows, *dense_strides(sizes[: spec.outer])]
    across = tuple((axis, len(sizes) + 1 + axis) for axis in range(spec.outer))
    first, second, stores = list(spec.instructions), list(spec.instructions), list[Output]()
    for number in reductions:
        reduction, loads = spec.instructions[number], []
        # An arg-reduction leaves the extreme and its position, and the second phase takes both.
        extreme = reduction._replace(dtype=spec.instructions[reduction.args[0]].dtype, args=reduction.args[:1])
        for part in (extreme, reduction)[: len(reduction.args)]:
            buffer, offset = len(spec.buffers) + len(stores), len(extended)
            extended.append(0)
            stores.append(Output(buffer, Address(offset, across), (len(first),), None))
            first.append(part)
            loads.append(len(second))
            second.append(
                Instruction("load", part.dtype, (), (buffer, Address(offset, (*across, (axes[0], len(sizes))))))
            )
        second[number] = reduction._replace(args=tuple(loads))
    partials = [(first[store.args[0]].dtype, rows * len(chunks)) for store in stores]
    lengths += tuple(length for _, length in partials)
    base = spec._replace(buffers=spec.buffers + tuple(d for d, _ in partials), sizes=len(extended))
    base = base._replace(unrolled=tuple(pair for pair in spec.unrolled if pair[0] >= len(shape)))

    cut, tiles = _pruned(base, first, along + stores), []
    for corner in corners:
        for store in stores:
            extended[store.address.offset] = chunks[corner[spec.outer :]] * rows
        tiles.append(_tile(cut, tuple(extended), lengths, corner, shape))
    for store in stores:
        extended[store.address.offset] = 0
    extended[axes[0] : axes[-1] + 1] = [len(chunks)] + [1] * (len(axes) - 1)
    finish = _pruned(base._replace(template="row"), second, [o for o in spec.outputs if o not in along])
    rest = _cut(finish, tuple(extended), lengths, room, may_reduce=False)
    return Tiling([(cut, tiles), *rest.phases], (), partials) if rest and _writes_apart(tiles) else None


def _cut(spec: Spec, sizes: Shape, lengths: Shape, room: int, may_reduce: bool) -> Tiling | None:
    shape = _tile_shape(spec, sizes, lengths, room)
    if shape is None:
        return None
    if shape[spec.outer :] != sizes[spec.outer : len(shape)]:
        return _in_two_phases(spec, sizes, lengths, shape, room) if may_reduce else None
    tiles = [_tile(spec, sizes, lengths, corner, shape) for corner in _corners(sizes, shape) or ()]
    return Tiling([(spec, tiles)], (), ()) if tiles and _writes_apart(tiles) else None


def cut_into_tiles(spec: Spec, sizes: Shape, lengths: Shape, room: int) -> Tiling | None:
    """Tiles whose windows take about `room` bytes. `lengths` counts each buffer's elements. None if there are none."""
    if spec.outline:
        return None
    # Loads share a window only if they move together and lie close, as a stencil's do.
    origins, instructions = list(range(len(spec.buffers))), list(spec.instructions)
    clusters: dict[object, list[tuple[int, int]]] = {}
    for number, (kind, dtype, args, detail) in enumerate(instructions):
        if kind == "load":
            buffer, offset = detail[0], sizes[detail[1].offset]
            near = clusters.setdefault((buffer, detail[1].strides), [])
            window = next(
                (other for other, at in near if abs(at - offset) * dtype.itemsize <= room // 16), len(origins)
            )
            if window == len(origins):
                near.append((window, offset))
                origins.append(buffer)
            instructions[number] = Instruction(kind, dtype, args, (window, detail[1]))
    spec = spec._replace(instructions=tuple(instructions), buffers=tuple(spec.buffers[origin] for origin in origins))
    tiling = _cut(spec, sizes, tuple(lengths[origin] for origin in origins), room, may_reduce=True)
    return tiling and tiling._replace(origins=origins)
