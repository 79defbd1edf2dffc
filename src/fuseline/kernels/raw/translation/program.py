"""A source's functions. Only those that the kernel reaches are translated, once for each set of address spaces."""

import re
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

from fuseline.backends.raw import LOCAL_ALIGNMENT, Parameter
from fuseline.kernels.raw import limits
from fuseline.kernels.raw.c_kernels import only_kernel
from fuseline.kernels.raw.declarations import Function, declared
from fuseline.kernels.raw.layouts import VOID, Declared, Space, Type
from fuseline.kernels.raw.tokens import Token, Unreadable
from fuseline.kernels.raw.translation.divergence import Divergence
from fuseline.kernels.raw.translation.expressions import BOOL, Frame, Value, same
from fuseline.kernels.raw.translation.statements import DYNAMIC, Statements
from fuseline.kernels.raw.translation.unsupported import unsupported

_HEADERS = "cuda cuda_runtime device_launch_parameters math cmath math_constants float cfloat limits climits stdint"
_HEADERS += " cstdint stdio stdlib assert"
_KNOWN_INCLUDE = re.compile(rf"#include [<\"]({'|'.join(_HEADERS.split())})(\.h)?[>\"]")


def _exact(types: Sequence[Type], function: Function) -> bool:
    own = [type for _, type in function.parameters]
    return len(types) == len(own) and all(map(same, types, own))


class Program(Statements):
    def __init__(self, tokens: Sequence[Token], language: str, features: Mapping[str, str]) -> None:
        super().__init__([token for token in tokens if not _KNOWN_INCLUDE.fullmatch(token.text)], language, features)
        self._globals, self._defined = self.names, list[Function]()
        self._open: list[Function] = []  # those that are being translated
        self._declarations_at: list[tuple[int, Function]] = []  # prototypes too
        self._instances: dict[object, tuple[Value, Divergence]] = {}
        self._instance_counts = Counter[Function]()

    def _template(self) -> None:
        """Its name is withheld, from plain functions too, since C++ might choose it over them."""
        error, depth = unsupported(self.take()), 0
        while depth := depth + {"<": 1, ">": -1, ">>": -2}.get(self.skip()[0].text, 0):
            pass
        head = [self.skip()]
        while head[-1][-1].text not in (";", "}"):
            head.append(self.skip())
        texts = [piece[0].text for piece in head]
        if "operator" in texts:
            raise error
        ends = ("(", "<", "{", "=", ":", ";", "[")
        names = [a for a, b in pairwise(texts) if a.isidentifier() and b in ends and not self.names.get(a)]
        names += [a for a in texts if isinstance(self.names.get(a), Function)]
        self.withheld |= dict.fromkeys(names, error)

    def _operator(self, name: Token) -> None:
        """One on a struct or a vector is passed over, since each use of it is refused."""
        symbol, meanings = self.take().text, [self.names.get(token.text) for token in self.skip()]
        if symbol in (",", "&", "++", "--") or not any(isinstance(x, Type) and x.members for x in meanings):
            raise unsupported(name)
        self.skip()

    def _read_declarations(self) -> None:
        while self.peek().text:
            if self.accept("extern", '"C"', "{") or self.accept("}") or self.accept(";") or self.static_assertion():
                continue
            if self.cuda and self.peek().text == "template":
                self._template()
                continue
            given = self.specifiers()
            for _ in self.items(";"):
                name, type = self.declarator(given)
                if name.text == "operator":
                    self._operator(name)
                    break
                if self.accept("("):
                    start, function = self.at, self.function(name, given, type)
                    self._declarations_at.append((start, function))
                    self._defined += [function] * bool(function.body)
                    self.names[name.text] = function
                    break
                self.declaration(name, type, given, inside=False)

    def _translated(self, function: Function, types: Sequence[Type], frame: Frame) -> tuple[list[Value], str]:
        """Its parameters and its body."""
        if function in self._open:
            raise self.refused(f"{function.name.text!r} calls itself, which is not translated")
        kept = self.at, self.names, self.frame
        self.at, self.names, self.frame = function.body or 0, ChainMap({}, *self._globals.maps), frame
        self._open.append(function)
        parameters = [self.variable(name, type) for (name, _), type in zip(function.parameters, types, strict=True)]
        frame.divergence.parameters = [parameter.variable for parameter in parameters]
        body = self.block()
        if self.cuda:
            frame.divergence.check()
        self._open.pop()
        self.at, self.names, self.frame = kept
        return parameters, body

    def _viable(self, function: Function, args: Sequence[Value]) -> bool:
        """Whether it is declared before this call, and might take the arguments."""
        types = [type for _, type in function.parameters]
        earlier = [f for at, f in self._declarations_at if at < self.at and f.name.text == function.name.text]
        if len(types) != len(args) or not any(_exact(types, f) for f in earlier):
            return False
        return all(
            same(arg.type, type) or not (arg.type.members or (self.cuda and type.members))
            for arg, type in zip(args, types, strict=True)
        )

    def _chosen(self, name: Token, args: Sequence[Value]) -> Function | None:
        """None for the library's."""
        named = [f for f in self._defined if f.name.text == name.text and "kernel" not in f.specifiers.words]
        fitting, built_in = [f for f in named if self._viable(f, args)], self.library_function(name.text)
        if built_in and not fitting:
            return None
        if len(fitting) > 1 or built_in:
            fitting = [f for f in fitting if _exact([arg.type for arg in args], f)]
        if len(fitting) != 1:
            raise Unreadable(
                name, f"there is not just one function {name.text!r} whose parameters are these arguments'"
            )
        return fitting[0]

    def call(self, name: Token, args: Sequence[Value]) -> Value:
        if not (isinstance(self.names.get(name.text), Function) and (function := self._chosen(name, args))):
            return super().call(name, args)
        types = [type.renewed() for _, type in function.parameters]
        given = ", ".join(self.converted(arg, type).text for arg, type in zip(args, types, strict=True))
        if (key := (function, *[self.out.resolved(self.out.spell(type)) for type in types])) not in self._instances:
            self._instance_counts[function] += 1
            limits.INSTANCES.check(self._instance_counts[function], name)
            frame, own = Frame(function.result.renewed().bare), self.out.fresh(name.text)
            parameters, body = self._translated(function, types, frame)
            if DYNAMIC in re.findall(r"\w+", body):
                raise Unreadable(name, f"{name.text!r} uses extern shared memory; let the kernel pass it a pointer")
            self.out.definitions.append(self.mark(function.name).rstrip())
            self.out.function(frame.result, own, [self.out.spell(x.type, x.text) for x in parameters], body)
            self._instances[key] = Value(own, frame.result), frame.divergence
        instance, divergence = self._instances[key]
        self.frame.divergence.calls(name, divergence, [arg.reads for arg in args])
        self.frame.changes.append("")
        return Value(f"{instance.text}({given})", instance.type)

    def _passed(self, value: Value, parameter: Parameter, opening: list[str]) -> str:
        """A kernel's parameter. If it has to come as something else, `opening` gets a line that makes it."""
        declaration, passed = self.out.spell(value.type, value.text), self.out.fresh("passed")
        if parameter.kind == "local":
            opening.append(f"{declaration} = ({self.out.spell(value.type.bare)})({DYNAMIC} + {passed});")
            return f"unsigned int {passed}"
        if same(value.type, BOOL):
            opening.append(f"{declaration} = {passed};")
            return f"unsigned char {passed}"
        return declaration

    def _head(self, found: Declared) -> str:
        if not self.cuda:
            bounds = found.group and found.group[0] * found.group[1] * found.group[2]
            return f'extern "C" __global__ void{f" __launch_bounds__({bounds})" * bool(bounds)}'
        return "__kernel void"

    def translated(self, name: str) -> tuple[str, str, Declared]:
        self._read_declarations()
        if name in self.withheld:
            raise self.withheld[name]
        kernel = only_kernel(name, [function for function in self._defined if "kernel" in function.specifiers.words])
        self.at, own, frame = kernel.body or 0, self.out.fresh(name), Frame(VOID, kernel=True)
        types = [type.renewed() for _, type in kernel.parameters]
        for type in types:
            self.out.spell(type)  # which refuses what has no translation
            if type.kind == "pointer":
                type.space.join(Space("global"))
        found, opening = declared(kernel), list[str]()
        values, body = self._translated(kernel, types, frame)
        parameters = [self._passed(value, p, opening) for value, p in zip(values, found.parameters, strict=True)]
        if DYNAMIC in re.findall(r"\w+", body):
            parameters.append(f"__local ulong2 *{DYNAMIC}")
            found = found._replace(parameters=[*found.parameters, Parameter("extern shared", "local")])
        elif any(parameter.kind == "local" for parameter in found.parameters):
            frame.shared.append(
                f"extern __shared__ unsigned char {DYNAMIC}[] __attribute__((aligned({LOCAL_ALIGNMENT})));"
            )
        head = f"{self.mark(kernel.name)}{self._head(found)} {own}({', '.join(parameters)}) {{"
        self.out.definitions.append("\n".join([head, *frame.shared, *opening, body, "}"]))
        return self.out.text(), own, found
