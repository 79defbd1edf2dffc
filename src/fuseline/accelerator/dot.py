"""A plan as a Graphviz digraph: a box for each launch, and an arrow for each value that passes between two."""

from collections.abc import Sequence

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.view import View
from fuseline.graph.plan import Plan, Product, Step
from fuseline.runtime.log.records import Site, SourceLine

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}


def _quoted(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c, c) if c.isprintable() or c == "\n" else " " for c in text) + '"'


def _layout(whole: View) -> str:
    return _quoted(f"{whole.dtype}{list(whole.shape)}")


def _label(step: Step, sites: Sequence[Site | None]) -> str:
    work = step.work
    name = "matmul" if isinstance(work, Product) else work.name if isinstance(work, Call) else work.template
    lines = dict.fromkeys(SourceLine.at(site) for entry in step.entries if (site := sites[entry]))
    return _quoted("\n".join([name, *(f"{line}  {line.text}".rstrip() for line in lines)]))


def to_dot(name: str, plan: Plan, sites: Sequence[Site | None]) -> str:
    lines, makers = [f"label={_quoted(name)}"], dict[int, str]()  # by block
    for number, step in enumerate(plan.steps):
        lines.append(f"step{number} [shape=box, label={_label(step, sites)}]")
        for read in step.reads:
            if read.block not in makers:
                makers[read.block] = f"input{read.block}"
                lines.append(f'input{read.block} [label="input"]')
            lines.append(f"{makers[read.block]} -> step{number} [label={_layout(read.whole)}]")
        makers |= {write.block: f"step{number}" for write in step.writes}
    for _, block, whole in plan.outputs:
        if block in makers:
            lines += [f'output{block} [label="output"]', f"{makers[block]} -> output{block} [label={_layout(whole)}]"]
    return f"digraph {_quoted(name)} {{\n" + "".join(f"    {line};\n" for line in lines) + "}\n"
