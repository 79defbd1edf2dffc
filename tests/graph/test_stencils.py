"""Steps of a stencil in one kernel give NumPy's bits. `RANDOM_STENCILS=2000` runs more programs, with new seeds."""

import math
import os
import random
from dataclasses import replace

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.codegen.templates.cpu import simd_stencil
from fuseline.codegen.templates.gpu import simt_stencil
from fuseline.graph.passes import parts
from fuseline.graph.passes.spec import NARROW
from fuseline.graph.stencils import chains, fields
from fuseline.graph.stencils import tiles as stencil_tiles

from support import assert_same, backend, counted, quiet
from support.interpreter import Threads

MORE = int(os.environ.get("RANDOM_STENCILS", "0"))
SEEDS = random.sample(range(1 << 30), MORE) if MORE else range(10)


def templates(*arrays):
    return [kernel.template for kernel in fl.explain(*arrays).kernels]


def noise(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).uniform(-4, 4, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


@pytest.fixture
def any_chain(monkeypatch):
    """Chains are made even where they gain nothing. Call it with a generator, which then picks each tile."""
    monkeypatch.setattr(chains, "SMALLEST_GRID", 1)
    monkeypatch.setattr(parts, "_LEAST_SIZE", 1)
    monkeypatch.setattr(chains, "_WORTHWHILE", math.inf)
    monkeypatch.setattr(stencil_tiles, "_CACHE", 1 << 13)
    stencil_tiles.ranked_tiles.cache_clear()
    fl.configure(cache_graphs=False)

    def pick_with(rng):
        def shuffled(outline, grid, target):
            tiles = stencil_tiles.ranked_tiles(outline, grid, target)
            return [rng.choice([own for own in tiles if own[0] <= 20 * tiles[0][0]])]

        monkeypatch.setattr(simt_stencil, "ranked_tiles", shuffled)
        monkeypatch.setattr(simd_stencil, "ranked_tiles", shuffled)

    yield pick_with
    stencil_tiles.ranked_tiles.cache_clear()


class Program:
    """The same random steps, whichever namespace runs them."""

    def __init__(self, xp, seed):
        self.xp, self.rng = xp, random.Random(seed)
        rng, rank = self.rng, self.rng.choice([1, 2, 2, 2, 3])
        longest, multiple = {1: 2500, 2: 150, 3: 30}[rank], rng.choice([1, 4])
        self.shape = tuple(-(-rng.randint(7, longest) // multiple) * multiple for _ in range(rank))
        self.axes, self.margins = range(rank), None
        dtypes = rng.choice([["f4"], ["f4"], ["f8"], ["f4", "f8"], ["i4"], ["u1", "i8"], ["f2"], ["c8"], ["?", "i2"]])
        with quiet():
            hosts = [noise(self.shape, rng.choice(dtypes), seed + n) for n in range(rng.randint(1, 3))]
        self.fields = [xp.array(host) for host in hosts]
        self.row = xp.array(noise(self.shape[-1:], "f4", seed).astype("i1"))
        self.kept = []
        if rng.random() < 0.4:  # The fields lie in one storage.
            gap, size = rng.choice([0, 1, 5]), math.prod(self.shape)
            self.kept.append(storage := xp.ones((gap + size) * len(hosts) + rng.choice([0, 3]), hosts[0].dtype))
            for place, field in enumerate(self.fields):
                self.fields[place] = storage[gap + place * (gap + size) :][:size].reshape(self.shape)
                self.fields[place][...] = field.astype(storage.dtype)

    def combined(self, terms):
        rng, xp, total = self.rng, self.xp, terms[0]
        for term in terms[1:]:
            kind = rng.randrange(6)
            if kind == 0:
                total = xp.where(total.real > term.real, total, term)
            else:
                total = total + term if kind < 3 else total - term * 1 if kind < 5 else total + term * 2
        return total

    def windows(self, shape, count, reach):
        """Of this shape, in the fields, at random places."""
        places = ([self.rng.randint(0, own) for own in reach] for _ in range(count))
        return [self.any()[tuple(slice(at, at + n) for at, n in zip(own, shape, strict=True))] for own in places]

    def any(self):
        return self.rng.choice(self.fields)

    def assign(self, field, where, value):
        field[where] = (
            self.xp.array(value).astype(field.dtype)
            if np.can_cast(value.dtype, field.dtype, "same_kind") or field.dtype == bool
            else field[where]
        )

    def interior(self):
        if self.margins is None or self.rng.random() < 0.3:
            self.margins = [(self.rng.randint(0, 2), self.rng.randint(0, 2)) for _ in self.axes]
        margins = self.margins
        where = tuple(slice(before, n - after) for (before, after), n in zip(margins, self.shape, strict=True))
        shape = [own.stop - own.start for own in where]
        value = self.combined(self.windows(shape, self.rng.randint(2, 4), list(map(sum, margins))))
        if self.rng.random() < 0.3:
            value = value + self.row[where[-1]]
        self.assign(self.any(), where, value)

    def periodic(self):
        rng, xp = self.rng, self.xp
        shifts = ([rng.choice([-2, -1, -1, 0, 1, 1]) for _ in self.axes] for _ in range(rng.randint(2, 3)))
        terms = [
            xp.roll(self.any(), own[0], rng.choice(self.axes))
            if rng.random() < 0.7
            else xp.roll(self.any(), own, tuple(self.axes))
            for own in shifts
        ]
        self.fields[rng.randrange(len(self.fields))] = self.combined(terms)

    def flux(self):
        """Through an array that is shorter than the grid."""
        before = (slice(None),) * self.rng.choice(self.axes)
        field = self.any()
        flux = (
            self.combined(
                [field[(*before, slice(1, None))], self.any()[(*before, slice(-1))], field[(*before, slice(-1))]]
            )
            * 3
        )
        self.assign(field, (*before, slice(1, -1)), flux[(*before, slice(1, None))] - flux[(*before, slice(-1))])
        self.kept += [flux] * (self.rng.random() < 0.5)

    def boundary(self):
        before, field = (slice(None),) * self.rng.choice(self.axes), self.any()
        to, source = self.rng.choice([(0, 1), (-1, -2), (0, -2), (-1, 1), (0, None), (3, None)])
        field[(*before, to)] = 1 if source is None else field[(*before, source)]

    def other(self):
        kind, place = self.rng.randrange(4), self.rng.randrange(len(self.fields))
        if kind == 0:
            self.kept.append(self.any().copy())
        elif kind == 1:
            self.fields[place] = self.any() + self.xp.arange(self.shape[-1], dtype="u1")
        else:
            self.fields[place] = self.combined([self.any(), self.any()[::-1] if kind == 2 else self.any()[2]])

    def run(self):
        steps = self.rng.choice([[self.interior], [self.periodic], [self.interior, self.periodic, self.flux]])
        for _ in range(self.rng.randint(3, 7)):
            self.rng.choice(steps)()
            while self.rng.random() < 0.3:
                self.rng.choice([self.boundary, self.boundary, self.other])()
        return self.fields + self.kept


@pytest.mark.filterwarnings("ignore::fuseline.HostFallbackWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_stencils(device, any_chain, seed):
    any_chain(random.Random(seed))
    with quiet():
        assert_same(Program(fnp, seed).run(), Program(np, seed).run())


def heat(xp, u, steps=6):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return [u]


def burgers(xp, u):
    for _ in range(8):
        u = u - 0.1 * u * (u - xp.roll(u, 1)) + 0.01 * (xp.roll(u, -1) - 2 * u + xp.roll(u, 1))
    return [u]


def life(xp, cells, steps=4):
    cells = cells > 0
    for _ in range(steps):
        count = cells.astype("u1")
        count = count + xp.roll(count, 1, 0) + xp.roll(count, -1, 0)
        count = count + xp.roll(count, 1, 1) + xp.roll(count, -1, 1)
        cells = (count == 3) | (cells & (count == 4))
    return [cells]


def staggered(xp, height):
    flow = xp.diff(height, axis=1)
    for _ in range(4):
        flow = flow - 0.1 * xp.diff(height, axis=1)
        height[:, 1:-1] -= 0.1 * xp.diff(flow, axis=1)
    return [height, flow]


def insulated(xp, u):
    for _ in range(3):
        heat(xp, u, 1)
        u[:, -1] = u[:, -2]
        u[0] = u[1]
    return [u]


def cube(xp, u):
    for _ in range(2):
        u[1:-1, 1:-1, 1:-1] = u[2:, 1:-1, 1:-1] - u[1:-1, :-2, 1:-1] + u[1:-1, 1:-1, 2:] - u[:-2, 1:-1, :-2]
    return [u]


SHAPES = {
    heat: (84, 132),
    burgers: (9001,),
    life: (75, 81),
    staggered: (70, 100),
    insulated: (67, 90),
    cube: (17, 19, 20),
}


@pytest.mark.parametrize("program", SHAPES, ids=lambda program: program.__name__)
def test_usual_programs_become_stencil_kernels(device, any_chain, program):
    host = noise(SHAPES[program]) / 4
    results = program(fnp, fnp.array(host))
    assert "stencil" in templates(*results)
    assert_same(results, program(np, host))


@pytest.mark.every_platform
@pytest.mark.every_processor
def test_a_stencil_kernel_runs_everywhere(device, any_chain):
    host = noise((40, 52))
    results = [*heat(fnp, fnp.array(host), 2), *life(fnp, fnp.array(host), 1)]
    assert "stencil" in templates(*results)
    assert_same(results, [*heat(np, host.copy(), 2), *life(np, host, 1)])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_large_grid_takes_several_steps_a_pass_with_no_new_kernel_for_new_numbers(device):
    for turn, shape in enumerate([(330, 440), (332, 444)]):
        host = noise(shape)
        (u,) = heat(fnp, fnp.array(host), 8)
        assert sum(kernel.bytes_written for kernel in fl.explain(u).kernels) <= 2 * u.nbytes
        with counted() as grown:
            assert_same([u], heat(np, host, 8))
        assert not turn or grown["compiles"] == 0


def test_steps_stay_apart_below_level_2_and_where_a_reduction_comes_between(device, any_chain):
    u = fnp.array(noise((80, 80)))
    with fl.settings(optimization_level=1):
        assert templates(*heat(fnp, u, 3)) == ["map"] * 3
        fl.evaluate(u)
    for _ in range(3):
        u /= abs(heat(fnp, u, 1)[0]).max()
    assert "stencil" not in templates(u)


def test_a_value_between_steps_that_the_program_holds_is_stored(device, any_chain):
    def run(xp):
        u = xp.array(noise((80, 80)))
        view, before = u[3:, ::2], u.copy()
        between = heat(xp, u, 2)[0].copy()
        return [*heat(xp, u, 2), view, before, between]

    results = run(fnp)
    assert "stencil" in templates(*results)
    assert_same(results, run(np))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_complex_scalars_keep_a_kernels_arguments_within_4_kib(device, any_chain, monkeypatch):
    def run(xp):
        u = xp.array(noise((300,), "c8"))
        for step in range(12):
            u = sum((complex(step, term) for term in range(24)), xp.roll(u, 1)) - u
        return u

    kernels, build = [], simt_stencil.build
    monkeypatch.setattr(simt_stencil, "build", lambda *args: kernels.append(build(*args)) or kernels[-1])
    assert_same(run(fnp), run(np))
    assert max(8 * (own.sizes + len(own.buffers) + len(own.scalars)) for own in kernels) <= 4096


def ring(xp, u):
    for _ in range(4):
        u = u + xp.roll(u, 1) - xp.roll(u, -1)
    return u


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_tiles_times_tasks_may_pass_32_bits(device, any_chain, monkeypatch):
    monkeypatch.setattr(simd_stencil, "ranked_tiles", lambda *_: [(0, stencil_tiles.Tile((1,), (16,), ((0, 0),)))])
    monkeypatch.setattr(simd_stencil, "tasks_for", lambda *_: 50_000)
    host = np.random.default_rng(0).integers(0, 256, 1 << 21, "u1")
    result = ring(fnp, fnp.array(host))
    assert "stencil" in templates(result)
    assert_same(result, ring(np, host))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_the_last_tile_wraps_round_the_longest_grid_with_32_bit_indices(device, any_chain, monkeypatch):
    built, build = [], simt_stencil.build
    monkeypatch.setattr(simt_stencil, "build", lambda *key: built.append(key) or build(*key))
    fl.configure(kernel_cache=False)
    fl.evaluate(ring(fnp, fnp.array(np.ones(4096, "u1"))))
    ((spec, schedule),) = built
    source, result = np.zeros(NARROW, "u1"), np.zeros(NARROW, "u1")  # Only their ends are touched.
    source[-32:], source[:32] = np.split(ends := np.arange(64, dtype="u1") ** 2, 2)
    (function,), last = build(spec, schedule).functions, schedule.tile.count((NARROW,)) - 1
    sizes = [NARROW] + [0] * (spec.sizes - 1)
    Threads(function, [last - 1, last], sizes, [source, result], []).run(function.body)
    np.testing.assert_array_equal(result[-16:], ring(np, ends)[16:32])


@pytest.mark.parametrize("device", ["modest"], indirect=True)
def test_steps_stay_on_the_device_beside_one_that_it_lacks(device):
    fl.configure(host_fallback="raise")
    host = noise((200, 200))
    (u,) = heat(fnp, fnp.array(host), 3)
    with pytest.raises(fl.HostFallbackError):
        np.asarray(u[1:].astype("f8") * 3 > u[:-1])
    assert_same([u], heat(np, host, 3))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_group_may_have_fewer_threads_than_a_tile_is_wide(device, monkeypatch):
    monkeypatch.setattr(backend(), "target", replace(backend().target, lanes=16, group=16, largest_group=16))
    host = noise((90, 100))
    assert_same(heat(fnp, fnp.array(host), 3), heat(np, host, 3))


def at_an_offset(xp, storage):
    return insulated(xp, heat(xp, storage[3 : 3 + 70 * 90].reshape(70, 90), 3)[0])


def reshaped(xp, storage):
    return insulated(xp, storage.reshape(70, 90))


def stacked(xp, storage):
    u, v, _ = storage[:18900].reshape(3, 70, 90)
    for _ in range(6):
        u[1:-1, 1:-1] += 0.1 * (v[2:, 1:-1] - v[:-2, 1:-1] + u[1:-1, 2:])
        v[1:-1, 1:-1] -= 0.1 * (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1])
    return [u, v]


@pytest.mark.parametrize(
    ("program", "size"), [(at_an_offset, 6304), (at_an_offset, 19000), (stacked, 18900), (reshaped, 6300)]
)
def test_steps_merge_on_a_grid_inside_a_larger_storage(device, any_chain, program, size):
    host = noise((size,)) / 4
    program(fnp, storage := fnp.array(host))
    assert "stencil" in templates(storage) and len(templates(storage)) <= 6
    program(np, host)
    assert_same(storage, host)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_planning_looks_at_each_step_only_a_few_times(device, monkeypatch):
    looks, extend = [], fields.Grower.extend
    monkeypatch.setattr(fields.Grower, "extend", lambda *args: looks.append(1) or extend(*args))
    table = fnp.array(noise((70, 70)))
    for row in range(1, 70):
        table[row] = table[row - 1] * 0.5
    assert len(templates(table)) >= 69 and not looks
    fl.evaluate(table)
    monkeypatch.setattr(chains, "_WORTHWHILE", 0)
    assert len(templates(*heat(fnp, table, 60))) == 60 and 0 < len(looks) <= 60


def test_a_long_time_loop_searches_for_its_chain_only_at_its_ends(monkeypatch):
    searches, quickest = [], chains._quickest
    monkeypatch.setattr(chains, "_quickest", lambda *args: searches.append(1) or quickest(*args))
    monkeypatch.setattr(chains, "_HORIZON", 24)

    def steps(xp):
        u = xp.array(noise((1 << 20,)))
        for _ in range(150):
            u = 0.5 * (xp.roll(u, 1) + xp.roll(u, -1))
        return u

    with fl.settings(device="cpu"), fl.deferred():
        kernels = templates(got := steps(fnp))
        assert 0 < len(searches) < kernels.count("stencil") / 2
        assert_same(got, steps(np))
