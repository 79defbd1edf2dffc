"""Write docs/public.md from the code: python scripts/list_public.py

A test compares the two, so a change to what is public always shows as a change to that page.
"""

import dataclasses
import dis
import inspect
import textwrap
from concurrent.futures import Future
from pathlib import Path

import numpy
import typer

import fuseline as fl
import fuseline.distributed
import fuseline.jobs
import fuseline.numpy
import fuseline.onnx
import fuseline.prometheus
import fuseline.serving
from fuseline.accelerator import graphs, streams
from fuseline.cli.commands import app
from fuseline.kernels.kernel import Kernel
from fuseline.profiling import counters, figures
from fuseline.runtime import reports

PAGE = Path(__file__).resolve().parent.parent / "docs" / "public.md"
MODULES = {"fuseline": fl, "fuseline.lang": fl.lang, "fuseline.nn": fl.nn, "fuseline.optim": fl.optim}
MODULES |= {"fuseline.onnx": fuseline.onnx, "fuseline.distributed": fuseline.distributed}
MODULES |= {"fuseline.jobs": fuseline.jobs, "fuseline.prometheus": fuseline.prometheus}
MODULES |= {"fuseline.serving": fuseline.serving}
MADE_BY_FUSELINE = (
    *(fl.DeviceInfo, fl.Health, fl.Profile, fl.Reading, fl.ResetResult, fl.Sensors, fl.nn.KeyValueCache),
    *(fl.optim.Optimizer, fuseline.jobs.JobFuture, fuseline.jobs.JobMetrics, fuseline.jobs.Resident),
    *(fuseline.jobs.ServiceStats, fuseline.jobs.WorkerStats, fuseline.prometheus.Endpoint, fuseline.onnx.Model),
)
UNNAMED = {
    "fl.stats()": counters.Stats,
    "fl.explain(...)": reports.Explanation,
    "fl.explain(...).kernels[0]": reports.KernelReport,
    "fl.kernel(...)": Kernel,
    "accelerator.graphs": graphs.Graphs,
    "accelerator.stream()": streams.Stream,
    "accelerator.record()": streams.Event,
    "profile.bottlenecks[0]": figures.Bottleneck,
    "profile.devices[0]": figures.DeviceFigures,
    "profile.kernels[0]": figures.KernelStats,
    "profile.layers[0]": figures.LayerCost,
    "profile.layers[0].layer": figures.Layer,
    "profile.lines[0]": figures.LineCost,
    "profile.memory[0]": figures.MemorySample,
    "profile.spans[0]": figures.Span,
    'profile.transfers["upload"]': figures.TransferStats,
    "a line of a profile or an explanation": figures.Line,
}
PROTOCOLS = ["__aenter__", "__await__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__"]
INTRODUCTION = """# What is public

This is the stable API. Later versions will keep these names and signatures, NumPy's names in `fuseline.numpy`, the
settings' environment variables and the [Prometheus metrics](health.md#prometheus). They will also read these formats:
[weights and optimiser state](training.md#weights-on-disk), [the settings file](settings.md) and `Hints.to_dict()`.

Everything else is private, and may change:

- every other module, even one with no underscore such as `fuseline.runtime`, and the module that a class is defined in;
- the constructor of a class that is listed without one, and whether a returned record is a named tuple;
- the exact class of an error, beyond those below and Python's own;
- generated code, the number of kernels, the disk cache's files, and the wording and layout of messages and reports.

`python scripts/list_public.py` writes this page from the code.
"""


class Named(str):
    __repr__ = str.__str__


def signature(function):
    def plain(parameter):
        default = parameter.default
        named = isinstance(default, type) and default is not parameter.empty
        return parameter.replace(annotation=parameter.empty, default=Named(default.__name__) if named else default)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def is_listed(kind):
    return any(getattr(module, kind.__name__, None) is kind for module in MODULES.values())


def own_classes(kind):
    """It and its private bases. A public base has its own entry."""
    for base in kind.__mro__:
        if not base.__module__.startswith("fuseline") or (base is not kind and is_listed(base)):
            return
        yield base


def members(kind):
    attributes, methods = set(), {}
    for base in own_classes(kind):
        attributes |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(made := vars(base).get("__init__")):
            attributes |= {step.argval for step in dis.get_instructions(made) if step.opname == "STORE_ATTR"}
    for name in sorted(attributes):
        if name[0] != "_" and inspect.isroutine(member := getattr(kind, name, None)) and callable(member):
            methods[name] = f".{name}{signature(member)}"
    names = [f".{name}" for name in sorted(attributes - methods.keys()) if name[0] != "_" or name in PROTOCOLS]
    names = [] if kind is Kernel else names  # To call one is an error.
    return [*textwrap.wrap(" ".join(names), 110), *methods.values()]


def settings(kind):
    def shown(value):
        return f"{type(value).__name__}()" if dataclasses.is_dataclass(value) else repr(value).replace(" ", "")

    return textwrap.wrap(", ".join(f"{field.name}={shown(field.default)}" for field in dataclasses.fields(kind)), 110)


def entry(name, value):
    if not inspect.isclass(value):
        return [name + ("" if inspect.ismodule(value) else signature(value))]
    bases = [base for base in value.__bases__ if issubclass(base, Exception | Future) or is_listed(base)]
    bases = bases or [base for base in value.__mro__[1:] if is_listed(base)]
    made = "" if value in MADE_BY_FUSELINE or issubclass(value, Exception) else signature(value)
    inside = members(value)
    if value in (fl.Config, fl.CudaConfig, fl.OpenCLConfig):
        inside = settings(value) + [line for line in inside if "(" in line]
    heading = f"class {name}{made}" + f": {', '.join(base.__name__ for base in bases)}" * bool(bases)
    return [heading, *(f"    {line}" for line in inside)]


def commands(command, path):
    words = [each.opts[0] if each.param_type_name == "option" else each.name.upper() for each in command.params]
    yield " ".join([path, *words])
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{path} {name}")


def beyond_numpy():
    def new(ours, theirs):
        return [name for name in dir(ours) if name[0] != "_" and not hasattr(theirs, name)]

    array = fuseline.numpy.zeros(1)
    methods = [f"ndarray.{name}{signature(getattr(array, name))}" for name in new(type(array), numpy.ndarray)]
    return new(fuseline.numpy, numpy) + methods


def page():
    sections = {
        f"`{title}`": [line for name in sorted(module.__all__) for line in entry(name, getattr(module, name))]
        for title, module in MODULES.items()
    }
    sections["`fuseline.numpy`, beyond NumPy's names"] = beyond_numpy()
    sections["Returned objects"] = [
        line for title, kind in UNNAMED.items() for line in (title, *(f"    {line}" for line in members(kind)))
    ]
    sections["Commands"] = list(commands(typer.main.get_command(app), "fuseline"))
    blocks = ["\n".join([f"## {title}", "", "```text", *lines, "```", ""]) for title, lines in sections.items()]
    return "\n".join([INTRODUCTION, *blocks])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
