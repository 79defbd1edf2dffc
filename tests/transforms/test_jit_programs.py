"""Seeded programs that keep state in every kind of place, and change it between calls and during them.

Each runs once under `jit` and once plainly. `STATE_PROGRAMS=20000` runs that many more, with new seeds.
"""

import os
import random
import warnings
from typing import NamedTuple

import pytest

import fuseline as fl

PRELUDE = """
import abc, argparse, collections, contextlib, copy, dataclasses, enum, fractions, functools, logging, operator
import itertools, pathlib, random, types, typing
import numpy
import fuseline as fl, fuseline.numpy as np
from fuseline import nn
class Plain:
    def __init__(self, v): self.v, self.step, self.log = v, 0, logging.getLogger("train")
    def get(self): return self.v
    @property
    def p(self): return self.v
class Other(Plain):
    def get(self): return super().get()
class Abstract(abc.ABC, Plain): pass
class Slots:
    __slots__ = ("v", "__w")
    def __init__(self, v): self.v = v
class Hidden:
    def __init__(self, v): self.__v = v
    def __call__(self): return self.__v
    def __getitem__(self, key): return self.__v
    def __neg__(self): return self.__v
    def __iter__(self): yield self.__v
    def __enter__(self): return self.__v
    def __exit__(self, *error): pass
    def put(self, v): self.__v = v
class Decorated(Plain):
    @jit
    def __call__(self): return self.v
class Lookup:
    def __init__(self, v): self.table = {"v": v}
    def __getattr__(self, name):
        if name == "table" or name not in self.table: raise AttributeError(name)
        return self.table[name]
class Intercept(Plain):
    def __getattribute__(self, name): return object.__getattribute__(self, "v" if name == "alias" else name)
class Field:
    def __get__(self, owner, cls): return owner.kept
    def __set__(self, owner, v): owner.kept = v
class Described:
    v = Field()
    def __init__(self, v): self.v = v
class Cached(Plain):
    @functools.cached_property
    def c(self): return self.v
class Attributes(dict): __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
class Bunch(dict):
    def __init__(self, **items): super().__init__(items); self.__dict__ = self
class Items(list): pass
class Missing(dict):
    def __missing__(self, key): return self["v"]
@dataclasses.dataclass
class Record:
    v: object
    folder: pathlib.Path = pathlib.Path("runs")
@dataclasses.dataclass(frozen=True)
class Frozen:
    v: object
class Named(typing.NamedTuple):
    v: object
class Layer(nn.Module):
    def __init__(self, v): self._v, self.step = v, 0
    def forward(self): return self._v
class Metres(float): pass
class Count(int): pass
class Text(str): pass
class Level(enum.IntEnum):
    A, B, C, D = range(1, 5)
class Vector(numpy.ndarray): pass
def holding(owner, v): owner.v = v; return owner
def closed(v): return lambda: v
def defaulted(v): return lambda a=v, *, b=v: (a, b)
def a_class(v): return type("Made", (), {"v": v, "get": classmethod(lambda cls: cls.v)})
def with_meta(v): return type("Meta", (type,), {"v": v})("Made", (), {})
def a_member(v): return holding(enum.Enum("Colour", "RED").RED, v)
def a_module(v): return holding(types.ModuleType("typing_game"), v)
def a_method(v): return type("Made", (), {"get": lambda self: v})()
def a_library_closure(v): return contextlib.contextmanager(lambda: (yield v))
def entered(manager):
    with manager as v: return v
def same(v): return v
def first(*items, **named): return items[0]
def each(v):
    for item in [v]: pass
    return item
def matched(v):
    match v:
        case Record(found): return found
def name(): return "v"
"""


class Holder(NamedTuple):
    make: str
    reads: str
    writes: str = ""  # none if it cannot change


ATTRIBUTE = "H.v; getattr(H, 'v'); getattr(H, name()); operator.attrgetter('v')(H); getattr(H, 'v', None)"
HOLDERS = [
    Holder("[V]", "H[0]; H[-1]; list(H)[0]; next(iter(H)); H[:][0]", "H[0] = V; H[:] = [V]; H.insert(0, V) or H.pop()"),
    Holder("(0, V)", "H[1]; H[-1]; first(*H[1:])"),
    Holder("{'v': V, 'step': 0}", "H['v']; H.get('v'); [*H.values()][0]; dict(**H)['v']; H[name()]", "H['v'] = V"),
    Holder("{7: V}", "H[7]; H[7.0]", "H[7] = V; H.update({7: V})"),
    Holder("{(1, 2): V}", "H[1, 2]", "H[1, 2] = V"),
    Holder("Items([V])", "H[0]; [*H][0]", "H[0] = V"),
    Holder("collections.deque([V])", "H[0]", "H[0] = V; H.appendleft(V)"),
    Holder("collections.OrderedDict(v=V)", "H['v']; [*H.values()][0]", "H['v'] = V"),
    Holder("collections.defaultdict(closed(V))", "H.default_factory(); H.copy()[1]", "H.default_factory = closed(V)"),
    Holder("collections.UserDict(v=V)", "H['v']; H.data['v']", "H['v'] = V"),
    Holder("collections.ChainMap({}, {'v': V})", "H['v']", "H['v'] = V; H.maps[1]['v'] = V"),
    Holder("Missing(v=V)", "H['other']; H['v']", "H['v'] = V; H['other'] = V"),
    Holder("Attributes(v=V)", "H.v; H['v']", "H.v = V"),
    Holder("Bunch(v=V)", "H.v; H['v']", "H.v = V; H['v'] = V"),
    Holder(
        "Plain(V)",
        ATTRIBUTE + "; H.get(); H.p; vars(H)['v']; H.__dict__['v']; copy.copy(H).v; type(H).get(H); Plain.get(H)",
        "H.v = V; vars(H)['v'] = V; H.get = closed(V); H.__class__ = Other; H.__dict__ = {'v': V}",
    ),
    Holder("Other(V)", "H.get(); H.p", "H.v = V"),
    Holder("Abstract(V)", "H.get(); H.v", "H.v = V"),
    Holder("Slots(V)", ATTRIBUTE, "H.v = V"),
    Holder("Hidden(V)", "H(); H[0]; (-H); [*H][0]; entered(H); H._Hidden__v", "H.put(V)"),
    Holder("Decorated(V)", "H()", "H.v = V"),
    Holder("Lookup(V)", ATTRIBUTE, "H.table['v'] = V; H.v = V"),
    Holder("Intercept(V)", "H.alias; H.v", "H.v = V"),
    Holder("Described(V)", "H.v", "H.v = V"),
    Holder("Cached(V)", "H.c", "H.c = V; H.v = V; vars(H).pop('c', None)"),
    Holder("Record(V)", ATTRIBUTE + "; matched(H); dataclasses.replace(H).v", "H.v = V"),
    Holder("Frozen(V)", "H.v", "object.__setattr__(H, 'v', V)"),
    Holder("Named(V)", "H.v; H[0]; H._asdict()['v']"),
    Holder("types.SimpleNamespace(v=V)", ATTRIBUTE, "H.v = V"),
    Holder("argparse.Namespace(v=V)", ATTRIBUTE + "; vars(H)['v']", "H.v = V"),
    Holder("types.MappingProxyType({'v': V})", "H['v']"),
    Holder("Layer(V)", "H(); H.forward(); H._v", "H._v = V; H.forward = closed(V)"),
    Holder("nn.Sequential(lambda _, v=V: v)", "H(0)", "setattr(H, '0', lambda _, v=V: v)"),
    Holder("closed(V)", "H()", "H.__closure__[0].cell_contents = V"),
    Holder("defaulted(V)", "H()[0]; H(b=1)[0]", "H.__defaults__ = (V,)"),
    Holder("defaulted(V)", "H()[1]; H(1)[1]", "H.__kwdefaults__['b'] = V"),
    Holder("holding(lambda: 0, V)", "H.v", "H.v = V"),
    Holder("holding(jit(lambda: 0), V)", "H.v", "H.v = V"),
    Holder("functools.partial(same, V)", "H(); H.args[0]"),
    Holder("functools.partial(same, v=V)", "H()", "H.keywords['v'] = V"),
    Holder("types.MethodType(holding(lambda self: 0, V), 1)", "H.v; H.__func__.v", "H.__func__.v = V"),
    Holder("Plain(V).get", "H(); H.__self__.v", "H.__self__.v = V"),
    Holder("{'v': V}.get", "H('v')", "H.__self__['v'] = V"),
    Holder("a_class(V)", "H.v; H.get(); H().v; H().get()", "H.v = V; H.get = staticmethod(closed(V))"),
    Holder("a_class(V)()", "H.v; H.get(); type(H).v; H.__class__.v", "type(H).v = V; H.v = V; vars(H).pop('v', None)"),
    Holder("type('Child', (a_class(V),), {})", "H.v; H().v", "H.__base__.v = V; H.v = V"),
    Holder("with_meta(V)", "H.v; type(H).v", "type(H).v = V"),
    Holder("a_member(V)", "H.v; type(H).RED.v; type(H)['RED'].v", "H.v = V"),
    Holder("a_module(V)", ATTRIBUTE, "H.v = V"),
    Holder("a_method(V)", "H.get()", "type(H).get = lambda self, v=V: v; H.__class__ = type(a_method(V))"),
    Holder("a_library_closure(V)", "entered(H())", "H.__wrapped__.__closure__[0].cell_contents = V"),
    Holder("[V, V, V, V, random.Random(0)]", "H[H[4].randrange(4)]", "H[0] = V"),
    Holder("itertools.cycle([V, None])", "(next(H), next(H))[0]"),
    Holder("functools.lru_cache(closed(V))", "H()", "H.__wrapped__.__closure__[0].cell_contents = V; H.cache_clear()"),
]
# How a number is kept, and how it is got back.
LEAVES = [
    *[
        ("V", use)
        for use in ("H", "H", "(H + 1)", "(2 if H % 2 else H)", "(H // 2 + 0.5**H)", "TABLE[H]", "TABLE[H:H + 3]")
    ],
    *[("float(V)", use) for use in ("H", "(H / 4)", "(1 if H > 2 else 3)", "int(H)")],
    ("Metres(V)", "H"),
    ("Count(V)", "H"),
    ("Text(V)", "int(H)"),
    ("str(V)", "len(format(0, H))"),
    ("Level(V)", "H.value"),
    ("V > 2", "(5 if H else 7)"),
    ("(None if V > 2 else V)", "(9 if H is None else H)"),
    ("fractions.Fraction(V, 2)", "float(H)"),
    ("numpy.float64(V)", "H"),
    ("numpy.full(3, V)", "H"),
    ("numpy.full(3, V).view(Vector)", "float(H[0])"),
    ("{V}", "max(H)"),
    ("[V] * 20", "sum(H)"),
    ("range(V)", "len(H)"),
    ("pathlib.Path(str(V))", "int(H.name)"),
    *[("np.full(3, float(V))", "H")] * 3,
    *[("TABLE[V:V + 3]", use) for use in ("H", "H[::-1]", "H[0]")],
]
DISGUISES = ["H"] * 8 + ["same(H)", "first(H)", "each(H)", "[H][0]", "(lambda: H)()", "(H if x.ndim else None)"]
DISGUISES += ["(lambda v: v)(v=H)", "[v for v in (H,)][0]", "{'k': H}['k']"]
ROOTS = ("global", "closure", "argument", "keyword")


def fill(template, holder="", value=""):
    words = template.replace("H", "\0").replace("V", "\1")
    for name in ("Hidden", "Vector"):  # Those letters in these names are not placeholders.
        words = words.replace(name.replace("H", "\0").replace("V", "\1"), name)
    return words.replace("\0", holder).replace("\1", value).strip()


class State:
    """One number, inside some holders."""

    def __init__(self, rng, name):
        self.rng, self.name, self.root, self.leaf = rng, name, rng.choice(ROOTS), rng.choice(LEAVES)
        self.holders = rng.choices(HOLDERS, k=rng.choice([0, 1, 1, 2, 2, 3]))
        self.paths = [rng.choice(holder.reads.split(";")) for holder in self.holders]

    def made(self, depth=0):
        text = fill(self.leaf[0], value=str(self.rng.randint(1, 4)))
        for holder in self.holders[depth:][::-1]:
            text = fill(holder.make, value=text)
        return text

    def reached(self, depth, disguised):
        text = self.name
        for path in self.paths[:depth]:
            text = fill(path, fill(self.rng.choice(DISGUISES), text) if disguised else text)
        return text

    def read(self, disguised=True):
        return fill(self.leaf[1], self.reached(len(self.holders), disguised))

    def change(self, inside=False):
        depths = [depth for depth, holder in enumerate(self.holders) if holder.writes]
        depth = self.rng.choice([*depths, *depths[-1:] * 2, *[None] * (not depths or not inside)])
        innermost = len(self.holders) - 1 if self.holders else None
        if depth == innermost and self.leaf[0].startswith(("np.full", "numpy.full")) and self.rng.random() < 0.4:
            return f"{self.reached(len(self.holders), inside)}[...] += 1"
        counts = inside and depth == innermost and self.leaf[0] in ("V", "float(V)")
        value = (
            f"{self.reached(len(self.holders), False)} % 4 + 1"
            if counts
            else self.made(0 if depth is None else depth + 1)
        )
        if depth is None:
            return f"{self.name} = {value}"
        return fill(self.rng.choice(self.holders[depth].writes.split(";")), self.reached(depth, inside), value)


def program(seed):
    rng = random.Random(seed)
    states = [State(rng, f"s{number}") for number in range(rng.randint(1, 3))]
    named = {root: [state.name for state in states if state.root == root] for root in ROOTS}
    body = [f"{word} {name}" for word, root in (("global", "global"), ("nonlocal", "closure")) for name in named[root]]
    body += [state.change(inside=True) for state in states if rng.random() < 0.1]
    body += [f"y{number} = x + {state.read()}" for number, state in enumerate(states)]
    body += [state.change(inside=True) for state in states if rng.random() < 0.15]
    body.append(f"return {', '.join(f'y{number}' for number in range(len(states)))},")
    parameters = ", ".join(["x", *named["argument"], *named["keyword"]])
    call = f"f({', '.join(['np.ones(3)', *named['argument'], *(f'{name}={name}' for name in named['keyword'])])})"
    lines = [f"global {name}" for name in named["global"]] + [f"{state.name} = {state.made()}" for state in states]
    lines += ["@jit", f"def f({parameters}):", *(f"    {line}" for line in body)]
    for _ in range(rng.randint(5, 12)):
        lines.append(f"yield [y.tolist() for y in {call}]")
        lines += [state.change() for state in states if rng.random() < 0.5]
    lines += [f"yield (np.ones(3) + {state.read(False)}).tolist()" for state in states]
    return "TABLE = np.arange(8.0) ** 2\ndef main():\n" + "".join(f"    {line}\n" for line in lines)


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def outcomes(source, jit):
    exec(_PRELUDE, scope := {"__name__": "fuseline_demo", "jit": jit})
    exec(source, scope)
    found = []
    try:
        found.extend(scope["main"]())
    except (AttributeError, TypeError, LookupError, ValueError) as error:  # Some changes break the program.
        found.append(type(error))
    return found


MORE = int(os.environ.get("STATE_PROGRAMS", 0))
SEEDS = range(start := random.randrange(1 << 30), start + MORE) if MORE else range(600)


@pytest.mark.parametrize("part", range(6))
def test_jit_gives_what_the_plain_function_does(part, traces):
    calls = 0
    for seed in SEEDS[part::6]:
        source = program(seed)
        with warnings.catch_warnings(action="ignore"):
            wanted = outcomes(source, lambda function: function)
            assert outcomes(source, fl.jit) == wanted, f"seed {seed}\n{source}"
        calls += len(wanted)
    assert len(SEEDS) / 12 < len(traces) < calls / 2
