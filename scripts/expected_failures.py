"""Compare a suite's outcomes with a list of expected failures: one test a line, under a heading with the reason."""

import collections
from pathlib import Path

FAILURES = ("failed", "started")  # A test that started and has no outcome took its process down.


def read_expected(path, fault_of=lambda test: None):
    """Returns the reason for each listed test. A heading may take several lines."""
    reasons, heading, in_heading = {}, "", False
    for number, line in enumerate(map(str.strip, Path(path).read_text(encoding="utf-8").splitlines()), 1):
        if line.startswith("#"):
            heading = f"{heading if in_heading else ''} {line.lstrip('# ')}".strip()
        elif line and not heading:
            raise ValueError(f"{path}:{number}: put a line that starts with # and gives the reason above this test")
        elif line and (fault := fault_of(line)):
            raise ValueError(f"{path}:{number}: {fault}")
        elif line in reasons:
            raise ValueError(f"{path}:{number}: {line} is listed twice")
        elif line:
            reasons[line] = heading
        in_heading = line.startswith("#")
    return reasons


def judge(outcomes, reasons):
    """Returns the failed tests that are not listed, the entries that passed, and the failures for each reason."""
    unlisted, passed, failed, counts = [], set(), set(), collections.Counter()
    for test, outcome in outcomes.items():
        entries = [name for name in (test, test.partition("[")[0]) if name in reasons]
        if outcome == "passed":
            passed.update(entries)
        elif outcome in FAILURES and entries:
            failed.update(entries)
            counts[reasons[entries[0]]] += 1
        elif outcome in FAILURES:
            unlisted.append(test)
    return unlisted, sorted(passed - failed), counts


def report_surprises(outcomes, reasons):
    """Prints how the outcomes differ from the list, and returns whether they do."""
    unlisted, passing, counts = judge(outcomes, reasons)
    for reason, count in counts.most_common():
        print(f"{count:5} expected: {reason}")
    for heading, tests in ("failed and are not listed", unlisted), ("are listed but passed; remove them", passing):
        if tests:
            print(f"These tests {heading}:", *tests, sep="\n")
    return bool(unlisted or passing)
