"""Built-in functions and variables. Each argument is cast to the type that the source's language would choose."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

from fuseline.kernels.raw.c_types import built_in_types
from fuseline.kernels.raw.layouts import VOID, Type, number
from fuseline.kernels.raw.tokens import Token
from fuseline.kernels.raw.translation import atomics, constants
from fuseline.kernels.raw.translation.divergence import VARYING
from fuseline.kernels.raw.translation.expressions import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    SIZE,
    UINT,
    Expressions,
    Value,
    common,
    same,
)
from fuseline.kernels.raw.translation.unsupported import unsupported

_UNARY = "sqrt rsqrt cbrt exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh"
_UNARY += " acosh atanh sinpi cospi erf erfc tgamma lgamma fabs floor ceil trunc round rint"
_BINARY = "pow atan2 fmod fmin fmax hypot copysign fdim remainder nextafter ldexp"
_MATH = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(_BINARY.split(), 2) | {"fma": 3}
_CLASSES = ("isnan", "isinf", "isfinite", "signbit")
_ROUGH = ("sin", "cos", "tan", "exp", "exp10", "log", "log2", "log10")  # The accurate function is within their bounds.
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INDICES = {"threadIdx": "local_id", "blockIdx": "group_id", "blockDim": "local_size", "gridDim": "num_groups"}
_AXES = {f"get_{function}": f"{variable}.{{0}}" for variable, function in _INDICES.items()}
_AXES |= {
    "get_global_id": "blockIdx.{0} * blockDim.{0} + threadIdx.{0}",
    "get_global_size": "gridDim.{0} * blockDim.{0}",
}
_AXES |= {"get_global_offset": "0"}
_BITS = {"float_as_int": (FLOAT, INT), "float_as_uint": (FLOAT, UINT), "double_as_longlong": (DOUBLE, LONG)}
_BITS |= {"int_as_float": (INT, FLOAT), "uint_as_float": (UINT, FLOAT), "longlong_as_double": (LONG, DOUBLE)}
_ROUNDINGS = {"rn": "rintf", "rz": "truncf", "ru": "ceilf", "rd": "floorf"}
_SATURATED = {  # NaN gives 0
    "int": "(float)a >= 0x1p31f ? 2147483647 : a != a ? 0 : (int){}(fmaxf(a, -0x1p31f))",
    "uint": "(float)a >= 0x1p32f ? ~0u : (unsigned){}(fmaxf(a, 0))",
}

# Functions of a, b and c, in the source's own language.
_FORMS = {
    "cuda": {f"__{name}f": f"{name}f(a)" for name in _ROUGH}
    | {f"__{t[0]}{op}_rn": f"({t})a {symbol} ({t})b" for op, symbol in _SYMBOLS.items() for t in ("float", "double")}
    | {f"__float2{t}_{mode}": form.format(f) for t, form in _SATURATED.items() for mode, f in _ROUNDINGS.items()}
    | {
        "__int2float_rn": "(float)(int)a",
        "__uint2float_rn": "(float)(unsigned)a",
        "sincosf": "(void)(*b = sinf(a), *c = cosf(a))",
        "__sincosf": "sincosf(a, b, c)",
        "__umul24": "((unsigned)a & 0xffffff) * ((unsigned)b & 0xffffff)",
        "__mul24": "(int)((((int)a & 0xffffff ^ 0x800000) - 0x800000u) * (((int)b & 0xffffff ^ 0x800000) - 0x800000u))",
        "__brev": " | ".join(f"((unsigned)a >> {bit} & 1) << {31 - bit}" for bit in range(32)),
        "__powf": "powf(a, b)",
        "__fdividef": "(float)a / (float)b",
        "fdividef": "(float)a / (float)b",
        "__fsqrt_rn": "sqrtf(a)",
        "__fmaf_rn": "fmaf(a, b, c)",
        "__saturatef": "fminf(fmaxf(a, 0), 1)",
        "__ldg": "*a",
        "llabs": "abs((long long)a)",
        "__ffs": "32 - __clz((unsigned)a & -(unsigned)a)",
        "__umulhi": "(unsigned)((unsigned long long)(unsigned)a * (unsigned)b >> 32)",
        "__mulhi": "(int)((long long)(int)a * (int)b >> 32)",
    },
    "opencl": {f"{p}_{name}": f"{name}(a)" for name in (*_ROUGH, "exp2", "sqrt", "rsqrt") for p in ("native", "half")}
    | {
        "native_divide": "a / b",
        "native_recip": "1 / a",
        "native_powr": "pow(a, b)",
        "mad": "a * b + c",
        "mad24": "a * b + c",
        "mul24": "a * b",
        "mix": "a + (b - a) * c",
        "clamp": "min(max(a, b), c)",
        "step": "b < a ? 0 : 1 + fmin(fabs(a), 0)",  # The last term gives it the arguments' type.
        "pown": "pow(a, b)",
    },
}

_Rule = Callable[..., Value]


class Library(Expressions):
    def _arity(self, name: str, args: Sequence[Value], count: int, kinds: Sequence[str] = ("number",)) -> None:
        if len(args) != count or any(arg.type.kind not in kinds for arg in args):
            raise self.refused(f"{name!r} is translated only for {count} arguments, each a {' or '.join(kinds)}")

    def _native(self, name: str, args: Sequence[Value], type: Type) -> Value:
        return Value(f"{name}({', '.join(self.converted(arg, type).text for arg in args)})", type)

    def _real(self, args: Sequence[Value]) -> Type:
        type = common(*[arg.type for arg in args])
        return DOUBLE if type.is_integer else type

    def _math(self, args: Sequence[Value], name: str, ending: str) -> Value:
        self._arity(name, args, _MATH[name])
        type = FLOAT if ending else self._real(args[:1] if name == "ldexp" else args)
        own = name + "f" * (not self.cuda and same(type, FLOAT))
        if name == "ldexp":
            return Value(f"{own}({self.converted(args[0], type).text}, {self.converted(args[1], INT).text})", type)
        return self._native(own, args, type)

    def _class(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, 1)
        return Value(f"({self._native(name, args, self._real(args)).text} != 0)", BOOL if self.cuda else INT)

    def _extreme(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, 2)
        if not (type := common(args[0].type, args[1].type)).is_integer:
            return self._math(args, f"f{name}", "")
        type = args[0].type if not self.cuda and same(args[0].type, args[1].type) else type
        return self.converted(self._native(name, args, common(type)), type.bare)

    def _abs(self, args: Sequence[Value]) -> Value:
        self._arity("abs", args, 1)
        if not (type := args[0].type).is_integer:
            return self._math(args, "fabs", "")
        unsigned = "size_t" if type.size == 8 else "unsigned"
        magnitude = self.helper(f"a < 0 ? -({unsigned})a : ({unsigned})a", args, name="abs")
        return self.cast(magnitude, common(type) if self.cuda else number(f"u{type.size}"))

    def _count_bits(self, args: Sequence[Value], name: str, ending: str = "") -> Value:
        self._arity(name, args, 1)
        if self.cuda:
            return self.cast(self._native({"popc": "popcount"}.get(name, name), args, SIZE if ending else UINT), INT)
        if not (type := args[0].type).is_integer or type.size < 4:
            raise self.refused(f"{name!r} is translated only for integers of 32 and 64 bits")
        return self.cast(self._native(f"__{name[:4]}{'ll' * (type.size == 8)}", args, number(f"u{type.size}")), type)

    def _function(self, name: str, result: Type, args: Sequence[Value], letters: str, body: str) -> Value:
        """Call a function whose body is in the other language."""
        parameters = [self.out.spell(arg.type.bare, letter) for arg, letter in zip(args, letters, strict=False)]
        if (key := self.out.resolved(" ".join([body, *parameters]))) not in self._functions:
            self._functions[key] = self.out.fresh(name)
            self.out.function(result, self._functions[key], parameters, body)
        return Value(f"{self._functions[key]}({', '.join(arg.text for arg in args)})", result)

    @cached_property
    def _functions(self) -> dict[str, str]:
        return {}

    def _reinterpreted(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, 1, ("number", "vector"))
        source, type = _BITS[name] if self.cuda else (args[0].type.bare, built_in_types(self.language)[name])
        if source.size != type.size or max(source.count, 1) != max(type.count, 1):
            raise self.refused(f"'as_{name}' is translated only between types with the same lanes and size")
        both = f"union {{ {self.out.spell(source, 'from')}; {self.out.spell(type, 'to')}; }} u;"
        return self._function(
            "bits", type, [self.converted(args[0], source)], "a", f"{{ {both} u.from = a; return u.to; }}"
        )

    def _convert(self, args: Sequence[Value], name: str) -> Value:
        self._arity(f"convert_{name}", args, 1, ("number", "vector"))
        if (type := built_in_types(self.language)[name]).count != args[0].type.count:
            raise self.refused(f"'convert_{name}' takes as many lanes as it gives")
        return self.helper("a", args, type, "convert") if type.count else self.cast(args[0], type)

    def _make(self, args: Sequence[Value], name: str) -> Value:
        self._arity(f"make_{name}", args, (type := built_in_types(self.language)[name]).count)
        return self.vector_of(type, args)

    def _dot(self, args: Sequence[Value]) -> Value:
        self._arity("dot", args, 2, ("vector",))
        return self.helper(" + ".join(f"a.{lane} * b.{lane}" for lane, _, _ in args[0].type.members), args, name="dot")

    def _length(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, 1 + (name == "distance"), ("vector",))
        if name == "distance":
            return self.helper("length(a - b)", args, name=name)
        lanes = [f"a.{lane}" for lane, _, _ in args[0].type.members]
        return self.helper(reduce("hypot({}, {})".format, lanes), args, name=name)  # No square may overflow.

    def _vector_access(self, args: Sequence[Value], kind: str, digit: str) -> Value:
        count, address = int(digit), args[-1].type if args else VOID
        if len(args) != 2 + (kind == "store") or address.kind != "pointer" or address.of.kind != "number":
            raise self.refused(f"'v{kind}{count}' takes an offset and a pointer to numbers")
        name, type = next(
            (name, type)
            for name, type in built_in_types(self.language).items()
            if type.count == count and type.dtype == address.of.dtype
        )
        if kind == "load":
            lanes = ", ".join(f"b[(size_t)a * {count} + {lane}]" for lane in range(count))
            return self.helper(f"({name})({lanes})", args, name="vload")
        self.frame.changes.append("")
        stores = ", ".join(f"c[(size_t)b * {count} + {lane}] = a.s{lane}" for lane in range(count))
        return self.helper(stores, [self.converted(args[0], type), *args[1:]], name="vstore")

    def _atomic(self, args: Sequence[Value], name: str) -> Value:
        operation, address = atomics.OPERATIONS[self.language][name], args[0].type if args else VOID
        if address.kind != "pointer" or not atomics.exists(operation, address.of):
            raise self.refused(f"{name!r} is not translated for this type of pointer")
        self._arity(name, args[1:], atomics.operands(operation))
        if self.cuda and address.space.root.name not in ("global", "local"):
            raise self.refused(f"{name!r} needs a pointer to global or shared memory")
        self.frame.changes.append("")
        self.frame.divergence.uses.append(VARYING)
        given = [args[0], *[self.cast(arg, address.of) for arg in args[1:]]]
        return self._function(
            f"atomic_{operation}", address.of.bare, given, "pab", atomics.body(operation, address, self.out)
        )

    def _synchronise(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, int(not self.cuda))
        waits, fences = name in ("__syncthreads", "barrier"), "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"
        if waits:
            self.frame.divergence.waits(self.peek(-1), f"this {name}")
        if self.cuda:
            return Value(f"{'barrier' if waits else 'mem_fence'}({fences})", VOID)
        return Value("__syncthreads()" if waits else "__threadfence()", VOID)

    def _axis(self, args: Sequence[Value], name: str) -> Value:
        self._arity(name, args, 1)
        self.frame.divergence.uses += [VARYING] * (name in ("get_local_id", "get_global_id"))
        if (axis := args[0].constant) is None:
            return self.helper(
                "".join(f"(uint)a == {n} ? {name}({n}) : " for n in range(3)) + f"{name}(3)", args, name=name
            )
        if not 0 <= axis < 3:
            return self.integer(int(name.endswith(("size", "groups"))), SIZE)
        return Value(f"(({self.out.spell(SIZE)}){_AXES[name].format('xyz'[axis])})", SIZE)

    def _form(self, args: Sequence[Value], name: str) -> Value:
        form = _FORMS[self.language][name]
        self._arity(name, args, len(set(re.findall(r"\b[abc]\b", form))), ("number", "vector", "pointer"))
        self.frame.changes += [""] * ("sincos" in name)
        return self.helper(form, args, name=name.strip("_"))

    @cached_property
    def _rules(self) -> dict[str, _Rule]:
        """By a pattern, whose groups follow the arguments."""
        types = "|".join(name for name, type in built_in_types(self.language).items() if type.dtype is not None)
        both: dict[str, _Rule] = {
            f"({'|'.join(_MATH)})({'f?' * self.cuda})": self._math,
            f"({'|'.join(_CLASSES)})": self._class,
            "(min|max)": self._extreme,
            "abs": self._abs,
            f"({'|'.join(_FORMS[self.language])})": self._form,
            f"({'|'.join(atomics.OPERATIONS[self.language])})": self._atomic,
        }
        if self.cuda:
            return both | {
                "(__syncthreads|__threadfence_block)": self._synchronise,
                "__(popc|clz)(ll|)": self._count_bits,
                f"__({'|'.join(_BITS)})": self._reinterpreted,
                rf"make_(?=\w+\d$)({types})": self._make,
            }
        return both | {
            "(barrier|mem_fence|read_mem_fence|write_mem_fence)": self._synchronise,
            "(popcount|clz)": self._count_bits,
            f"as_({types})": self._reinterpreted,
            f"convert_({types})": self._convert,
            f"({'|'.join(_AXES)})": self._axis,
            "(length|distance)": self._length,
            "dot": self._dot,
            "v(load|store)([234])": self._vector_access,
        }

    def library_function(self, name: str) -> tuple[_Rule, Sequence[str]] | None:
        found = ((rule, re.fullmatch(pattern, name)) for pattern, rule in self._rules.items())
        return next(((rule, match.groups()) for rule, match in found if match), None)

    def call(self, name: Token, args: Sequence[Value]) -> Value:
        if (found := self.library_function(name.text)) is None:
            raise unsupported(name)
        each_lane = name.text in (*_MATH, *_FORMS["opencl"], "min", "max") and name.text not in ("ldexp", "pown")
        if each_lane and len(args) <= 3 and any(arg.type.kind == "vector" for arg in args):
            return self.lanewise(f"{name.text}({', '.join('abc'[: len(args)])})", args, name.text)
        return found[0](args, *found[1])

    def built_in(self, name: Token) -> Value:
        if self.cuda and name.text in constants.CUDA:
            return self.inserted(constants.CUDA[name.text], name)
        if not (self.cuda and name.text in _INDICES):
            raise unsupported(name)
        if not (self.accept(".") and self.peek().text in ("x", "y", "z")):
            raise self.refused(f"{name.text} is translated only with .x, .y or .z after it")
        self.frame.divergence.uses += [VARYING] * (name.text == "threadIdx")
        return Value(f"((unsigned int)get_{_INDICES[name.text]}({'xyz'.index(self.take().text)}))", UINT)
