import re

import numpy as np
import pytest

import fuseline.numpy as fnp
from fuseline.profiling.fallbacks import Tally, tally
from fuseline.profiling.reports.fallbacks import fallback_report
from fuseline.runtime.launch import cpu_fallback

from support import run_python

SCRIPT = """import threading, fuseline, numpy as np, beside
a = np.arange(90_000.0)
for _ in range(3):
    np.roots(a * 0)
threading.Timer(0.1, beside.work, [a]).start()
print(np.roots(np.ones(3)))
raise SystemExit(4)
"""


def run(tmp_path, script, **variables):
    (tmp_path / "beside.py").write_text("import numpy as np\ndef work(a): np.i0(a / 9000)\n")
    (tmp_path / "main.py").write_text(script)
    return run_python("-m", "fuseline", "run", tmp_path / "main.py", check=False, **variables)


def test_the_report_names_each_line_and_takes_the_place_of_warnings(tmp_path):
    done = run(tmp_path, SCRIPT)
    assert (done.returncode, [line.split(maxsplit=3) for line in done.stderr.splitlines()]) == (
        4,
        [
            ["fuseline:", "4", "fallbacks", "to the host"],
            ["3x", "roots", "main.py:4", "np.roots(a * 0)"],
            ["1x", "i0", "beside.py:2", "def work(a): np.i0(a / 9000)"],
        ],
    )


def test_there_is_no_report_with_no_fallback_or_where_they_are_allowed(tmp_path):
    assert not run(tmp_path, "import numpy as np\nprint(np.arange(9000).sum())").stderr
    assert not run(tmp_path, SCRIPT, FUSELINE_HOST_FALLBACK="allow").stderr


def test_the_report_and_its_memory_are_bounded():
    tally = Tally()
    for line in range(5000):
        tally.add("f", "<string>", line)
    report = fallback_report(tally).splitlines()
    assert len(tally.counts) <= 1000 and len(report) == 12 and "5,000" in report[0] and "4,990" in report[-1]


@pytest.mark.parametrize("device", ["modest"], indirect=True)
def test_steps_that_the_cpu_took_over_are_reported(device, monkeypatch):
    monkeypatch.setattr(cpu_fallback, "tally", tally := Tally())
    tally.on = True
    assert np.array_equal(fnp.arange(9.0) * 2, np.arange(9.0) * 2)
    assert "lacks float64  test_fallback_report.py:" in fallback_report(tally)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_line_that_uploads_shared_memory_again_and_again_is_reported(device, monkeypatch):
    for name, value in vars(Tally()).items():
        monkeypatch.setattr(tally, name, value)
    tally.on, real = True, np.ones(40_000)
    shared = fnp.asarray(real)
    totals = [(shared * step).sum() for step in range(5)]
    assert totals == [40_000 * step for step in range(5)]
    assert re.search(r"3x  upload of shared memory  test_fallback_report.py:\d+  totals", fallback_report(tally))
