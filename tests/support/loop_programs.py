"""Random scripts made of loops. One seed always gives one script, and every script ends.

To run seeds 0 to 999 and print each failure, shrunk:

    PYTHONPATH=src:tests python -m support.loop_programs 0 1000
"""

import argparse
import ast
import random
import re
import sys

from support.loop_grammar import DEFINITIONS, PLACES, RACY, RULES, THREADED, VARIABLES
from support.loop_outcomes import IMPORT, difference, eagerly, outcome

__all__ = ["difference", "eagerly", "outcome", "program", "report", "shrink"]

KEEP = "# keep"  # Without a line that ends so, a script might hang or race.
MOST_ITERATIONS = 300  # of one nest of loops
LONGEST = 110  # characters from one rule
_PLACEHOLDER = re.compile(r"\$([A-Za-z_]+)(\d?)")


def _names_in(text):
    return set(re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*", text))


def _filled(template, choose):
    """Lines that replace a placeholder are indented like the line that it is on."""
    chosen = {}

    def replacement(match):
        if not match[2] or match[0] not in chosen:
            chosen[match[0]] = choose(match[1])
        line = template[: match.start()].rpartition("\n")[2]
        return chosen[match[0]].replace("\n", "\n" + line[: len(line) - len(line.lstrip())])

    return _PLACEHOLDER.sub(replacement, template)


class _Writer:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        long = pick.choice([1, 2, *range(3, 13), *range(3, 13), 16, 17, 20, pick.randint(63, 72)])
        short = pick.choice([1, 2, 3, 3, 4, 5, 8, min(long, 12)])
        n, m = (long, short) if pick.random() < 0.8 else (short, long)
        self.trips = {"rows": n, "columns": m, "steps": pick.randint(2, 12)}
        self.trips["while"] = self.trips["steps"]
        self.threaded = pick.random() < 0.03
        self.place = pick.choice(THREADED) if self.threaded else self.pick(PLACES)
        self.statements_left = pick.randint(4, 13)

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def derive(self, rule):
        while len(text := _filled(self.pick(RULES[rule]), self.derive)) > LONGEST:
            pass
        return text

    def expand(self, rule):
        while RACY.search(text := self.derive(rule)) and self.threaded:
            pass
        return text

    def compound(self, template, around, inside=()):
        special = {
            "block": lambda: self.block(around, 2),
            "body": lambda: self.block((*around, *inside), 5),
            "counter": lambda: f"count{len(around)}",
        }
        return _filled(template, lambda name: special[name]() if name in special else self.expand(name))

    def loop(self, around):
        """`around` has the kinds of the loops that this one is in."""
        room = MOST_ITERATIONS
        for kind in around:
            room //= self.trips[kind]
        weights = {"rows": 6, "columns": 6 if "rows" in around else 1, "steps": 3, "while": 1.5}
        weights = {kind: weight for kind, weight in weights.items() if kind not in around and self.trips[kind] <= room}
        if not weights:
            return self.expand("simple")
        kind = self.pick(weights)
        template = self.pick(RULES[kind]) + ("" if kind == "while" else "\n    $body")
        if self.random.random() < 0.08:
            template += "\nelse:\n    $simple"
        return self.compound(template, around, [kind])

    def statement(self, around):
        self.statements_left -= 1
        nests = self.statements_left > 0
        weights = {"simple": 14, "branch": 2.5 * nests, "loop": 4 * nests, "jump": 0.9}
        kind = self.pick(weights | {"return": 0.3 * ("def run" in self.place)})
        if kind == "branch":
            return self.compound(self.pick(RULES[kind]), around)
        return self.loop(around) if kind == "loop" else self.expand(kind)

    def block(self, around, most):
        count = self.random.randint(1, max(1, min(most, self.statements_left)))
        return "\n".join(self.statement(around) for _ in range(count))

    def loops(self):
        loops = []
        while self.statements_left > 0:
            template = self.pick({"$loop": 12, "try:\n    $loop\nexcept Exception:\n    errors += 1": 1})
            loops.append(_filled(template, lambda _: self.loop(())))
        return "\n".join(loops)


def _needed(table, text):
    """The entries that the text uses, directly or through later entries."""
    names = _names_in(text)
    for name in reversed(table):
        if name in names:
            names |= _names_in(table[name])
    return {name: entry for name, entry in table.items() if name in names}


def _as_attributes(text, names):
    """The variables of `for` loops stay local, as people write them."""
    names = [name for name in names if name not in ("i", "j", "step", "v", "row")]
    return re.sub(rf"(?<![\w.'\"])({'|'.join(names)})\b", r"self.\1", text)


def program(seed):
    writer = _Writer(seed)
    loops, change = writer.loops(), writer.expand("change") if "$change" in writer.place else ""
    variables = _needed({name: _filled(x, writer.derive) for name, x in VARIABLES.items()}, f"x {loops} {change}")
    setup = [f"{name} = {value}" for name, value in variables.items()]
    if "class Model" in writer.place:
        setup = [_as_attributes(line, variables) for line in setup]
        loops = "\n".join([*(x for x in setup if not x.startswith("self.")), _as_attributes(loops, variables)])
        setup = [line for line in setup if line.startswith("self.")]
    parts = {"setup": "\n".join(setup), "loops": loops, "change": change, "names": ", ".join(variables)}
    parts["results"] = "{" + ", ".join(f"{name!r}: {name}" for name in variables) + "}"
    text = _filled(writer.place, parts.get)
    definitions = [definition.strip() for definition in _needed(DEFINITIONS, text).values()]
    sizes = "n, m, steps = {rows}, {columns}, {steps}".format(**writer.trips)
    return "\n".join([IMPORT, *definitions, sizes, text.rstrip(), ""])


def _smaller(source):
    """The script with each statement deleted in turn, from the last to the first after the import."""
    lines, statements = source.splitlines(keepends=True), []
    for node in ast.walk(ast.parse(source)):
        for block in (getattr(node, field, None) for field in ("body", "orelse", "finalbody")):
            if isinstance(block, list):
                statements += [(statement, len(block) == 1) for statement in block]
    for statement, alone in sorted(statements, key=lambda pair: (-pair[0].end_lineno, pair[0].lineno)):
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])]) - 1
        if first and KEEP not in lines[first] and not (alone and isinstance(statement, ast.Pass)):
            filler = [" " * statement.col_offset + "pass\n"] if alone and "elif" not in lines[first] else []
            yield "".join(lines[:first] + filler + lines[statement.end_lineno :])


def _fails_at(path, source, **options):
    try:
        found = difference(source, **options)
    except SyntaxError:  # The variable of a `nonlocal` was deleted.
        return False
    return found is not None and found[0] == path


def shrink(source, **options):
    """Delete statements for as long as the same fact differs."""
    if (found := difference(source, **options)) is None:
        return source
    while smaller := next((x for x in _smaller(source) if _fails_at(found[0], x, **options)), None):
        source = smaller
    return source


def report(seed, source, found):
    path, expected, actual = found
    return f"seed {seed}:\n{source}\n{path} differs\n  NumPy:    {expected!r:.600}\n  fuseline: {actual!r:.600}\n"


def main():
    parser = argparse.ArgumentParser(description="Run a range of random loop programs, and print those that fail.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--whole", action="store_true", help="do not shrink failures")
    parser.add_argument("--verbose", action="store_true", help="print each seed first, to find a crash or a hang")
    options, failures = parser.parse_args(), 0
    for seed in range(options.start, options.stop):
        if options.verbose:
            print(seed, flush=True)
        if found := difference(source := program(seed)):
            failures += 1
            source = source if options.whole else shrink(source)
            print(report(seed, source, difference(source) or found), flush=True)
    print(f"{failures} of {options.stop - options.start} programs differ")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
