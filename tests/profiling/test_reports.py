import dataclasses
import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.cli.commands import app
from fuseline.profiling.figures import (
    Bottleneck,
    DeviceFigures,
    KernelStats,
    Layer,
    LayerCost,
    Line,
    LineCost,
    MemorySample,
    Span,
    TransferStats,
)
from fuseline.profiling.reports.files import save
from fuseline.profiling.reports.page import embedded, page
from fuseline.profiling.reports.table import table
from fuseline.profiling.reports.trace import chrome_trace
from fuseline.profiling.reports.wording import duration, percent, rate

from support import run_python
from support.browser import CHROMIUM, TWO_FRAMES, Browser

SLOW, COPY = Line("/home/a/fit.py", 14, "y = np.exp(x) * w"), Line("/home/a/fit.py", 9, "x = np.asarray(batch)")
MARKUP = (
    """</script></pre></style><!--<script>console.log(1)</script><img src=x onerror="console.log('2')">&lt; $data"""
)
HOSTILE = f"{MARKUP}\n\x1b[2J\x9b\x07\0\u202e\u2028\ud800"
AS_TEXT = MARKUP + r"\n\x1b[2J\x9b\x07\x00\u202e\u2028\ud800"


def figures(**given):
    nothing = dict.fromkeys(("devices", "lines", "layers", "kernels", "bottlenecks", "spans", "memory", "notes"), ())
    return SimpleNamespace(
        **nothing | {"seconds": 0.0, "transfers": {}, "compiles": 0, "compile_seconds": 0.0, "trend": None} | given
    )


def kernel(name, line, seconds, device="cuda:0", source="__global__ void k() {\n\treturn;\n}"):
    mean, code = seconds and seconds / 2, SimpleNamespace(source=lambda: source)
    return KernelStats(name, device, (line,), 2, 0, 3 * 10**9, seconds, *[mean] * 6, mean and 3e9 / mean, code)


def typical():
    return figures(
        seconds=0.01,
        devices=[DeviceFigures("cuda:0", "A card", 2 * 10**12, 0.4)],
        lines=[
            LineCost(SLOW, 0.004, {"kernel": 0.004, "compile": 0.002}, {"kernel": 2, "compile": 1}, True),
            LineCost(COPY, 0.001, {"upload": 0.001}, {"upload": 1}, False),
        ],
        kernels=[kernel("map_exp", SLOW, 0.004)],
        transfers={"upload": TransferStats(1, 2**24, 0.001, 2**24 / 0.001)},
        compiles=1,
        compile_seconds=0.002,
        trend="steady",
        bottlenecks=[Bottleneck("transfer-bound", "Copies took long.", "Keep the data on the device.", COPY)],
        spans=[
            Span("compile", "map_exp", "host", "MainThread", 0.0, 0.002, None, (SLOW,)),
            Span("upload", "upload", "cuda:0", "transfer 0", 0.002, 0.001, 2**24, (COPY,)),
            Span("kernel", "map_exp", "cuda:0", "compute 0", 0.004, 0.002, 3 * 10**9, (SLOW,)),
            Span("kernel", "map_exp", "cuda:0", "compute 0", 0.008, 0.002, 3 * 10**9, (SLOW,)),
        ],
        memory=[MemorySample("cuda:0", 0.002, 2**24, 0), MemorySample("cuda:0", 0.006, 2**25, 2**20)],
        notes=["One launch was not timed."],
    )


def named(text):
    """With this text wherever a string can be."""
    line = Line(text.replace("/", "|"), 7, text)
    return figures(
        seconds=1.0,
        devices=[DeviceFigures(text, text, 10**12, 0.5), DeviceFigures("cpu:0", "A processor", None, None)],
        lines=[LineCost(line._replace(number=7 + n), 1.0, {"kernel": 1.0}, {"kernel": 2}, False) for n in range(12)],
        layers=[LayerCost(layer := Layer(text, text, text, (text,)), 1.0, 0.5, True)] * 12,
        kernels=[dataclasses.replace(kernel(text, line, 1.0, text, text), failures=10**9)] * 12,
        bottlenecks=[Bottleneck(text, text, text, line)],
        spans=[Span("kernel", text, text, text, 0.0, 1.0, 8, (line,), layer, True, (text,))],
        memory=[MemorySample(text, 0.0, 8, 8)],
        notes=[text],
    )


def untimed():
    return figures(
        seconds=1.0,
        devices=[DeviceFigures("vulkan:0", "A card", None, None)],
        lines=[LineCost(SLOW, 0.0, {}, {"kernel": 2}, False)],
        kernels=[kernel("map_exp", SLOW, None, "vulkan:0")],
        transfers={"upload": TransferStats(1, 8, None, None)},
    )


def row_of(text, start):
    return next(row for row in text.splitlines() if row.startswith(start)).split()


def strict(text):
    return json.loads(text.encode(), parse_constant=pytest.fail)


def test_figures_have_three_digits_in_the_unit_that_they_round_to():
    times = [0, 4.2e-7, 9.996e-6, 9.9996e-4, 0.0123, 4321.0, None]
    assert [*map(duration, times)] == ["0 µs", "0.42 µs", "10.0 µs", "1.00 ms", "12.3 ms", "4,321 s", "-"]
    assert [*map(rate, [3.352e12, 9.999e8, None])] == ["3.35 TB/s", "1.00 GB/s", "-"]
    assert [*map(percent, [0, 0.001, 1.3, None])] == ["0%", "<1%", "130%", "-"]


def test_the_table_has_every_section_with_the_costliest_line_first():
    summary, lines, kernels, transfers, advice, notes = table(typical()).split("\n\n")
    assert all(fact in summary for fact in ("10.0 ms", "2 kernel launches", "1 compile in 2.00 ms", "40%", "32.0 MiB"))
    assert " ".join(lines.splitlines()[1].split()) == f"fit.py:14 ~4.00 ms 80% {SLOW.text} 2 kernels, 1 compile"
    assert " ".join(row_of(kernels, "map_exp")) == "map_exp 2 4.00 ms 2.00 ms 2.00 ms 1.50 TB/s 75% fit.py:14"
    assert " ".join(row_of(transfers, "upload")) == "upload 1 16.0 MiB 1.00 ms 16.8 GB/s"
    assert "transfer-bound at fit.py:9" in advice and "Keep the data" in advice and "not timed" in notes


@pytest.mark.parametrize("text", [HOSTILE, "長い名前" * 90, "x" * 5000, ""], ids=["hostile", "wide", "long", "empty"])
def test_the_table_fits_a_terminal_and_cannot_control_it(text):
    rows = table(named(text)).split("\n")
    assert all(row.isprintable() and cell_len(row) <= 120 for row in rows)
    assert any(":16 " in row and "1.00 s" in row for row in rows) and "and 2 more lines" in rows


def test_the_table_shows_what_was_not_measured_as_absent():
    text = table(untimed())
    assert row_of(text, "map_exp")[2:7] == ["-"] * 5 and row_of(text, "upload")[-2:] == ["-"] * 2
    assert row_of(text, "fit.py")[1:3] == ["-"] * 2 and "%" not in text
    assert "No work was recorded" in table(figures())


def test_the_trace_has_a_process_for_each_device_and_a_thread_for_each_track():
    events = strict(chrome_trace(typical()))["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [(processes[e["pid"]], threads[e["tid"]], e["ts"], e["dur"], e["args"]) for e in events if e["ph"] == "X"]
    slow, copy = ([f"{line.file}:{line.number}  {line.text}"] for line in (SLOW, COPY))
    assert slices == [
        ("cuda:0 (A card)", "compute 0", 4000, 2000, {"lines": slow, "bytes": 3 * 10**9}),
        ("cuda:0 (A card)", "compute 0", 8000, 2000, {"lines": slow, "bytes": 3 * 10**9}),
        ("cuda:0 (A card)", "transfer 0", 2000, 1000, {"lines": copy, "bytes": 2**24}),
        ("host", "MainThread", 0, 2000, {"lines": slow}),
    ]
    assert [e["name"] for e in events if e["ph"] == "X"] == ["map_exp", "map_exp", "upload", "compile map_exp"]
    counters = [(processes[e["pid"]], e["ts"], e["args"]) for e in events if e["ph"] == "C"]
    assert counters[1:] == [("cuda:0 (A card)", 6000, {"used": 2**25, "pooled": 2**20})]
    assert strict(chrome_trace(figures()))["traceEvents"] == []


def overlapping():
    draw = random.Random(0).randrange
    times = sorted((draw(3000) * 1.001e-6, draw(9) * 1.001e-6) for _ in range(3000))
    return figures(spans=[Span("wait", f"{n}", "host", "thread", *when, None, ()) for n, when in enumerate(times)])


@pytest.mark.parametrize("whole", [int, round])
def test_no_two_slices_of_a_thread_overlap_however_their_times_are_read(whole):
    slices = [event for event in strict(chrome_trace(overlapping()))["traceEvents"] if event["ph"] == "X"]
    assert len({event["name"] for event in slices}) == len(overlapping().spans)
    laid = sorted((event["tid"], whole(event["ts"] * 1000), whole(event["dur"] * 1000)) for event in slices)
    assert all(one[0] != other[0] or one[1] + one[2] <= other[1] for one, other in itertools.pairwise(laid))
    assert len({tid for tid, *_ in laid}) < 20


def test_names_stay_text_in_the_trace():
    trace = strict(chrome_trace(named(HOSTILE)))
    assert [event["name"] for event in trace["traceEvents"] if event["ph"] == "X"] == [AS_TEXT]
    assert json.dumps(trace, ensure_ascii=False).isprintable()


@pytest.mark.parametrize(("name", "report"), [("a.html", page), ("a.JSON", chrome_trace), ("a.txt", table)])
def test_a_file_gets_the_report_that_its_suffix_names(tmp_path, name, report):
    (tmp_path / name).write_text("before")
    mode = (tmp_path / name).stat().st_mode
    save(named(HOSTILE), str(tmp_path / name))
    assert (tmp_path / name).read_text("utf-8").strip() == report(named(HOSTILE)).strip()
    assert [path.stat().st_mode for path in tmp_path.iterdir()] == [mode]


def test_a_save_that_fails_says_why_and_leaves_what_was_there(tmp_path, monkeypatch):
    def fills_the_disk(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "a.html").write_text("before")
    monkeypatch.setattr(Path, "write_text", fills_the_disk)
    for name, message in ("a.pdf", r"\.html .* \.json .* \.txt"), ("b/a.txt", "no folder"), ("a.html", "space.*a.html"):
        with pytest.raises((ValueError, OSError), match=message):
            save(typical(), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]


@pytest.fixture(scope="module")
def chromium(need, tmp_path_factory):
    need(CHROMIUM, "chromium")
    started = Browser(tmp_path_factory.mktemp("chromium"))
    yield started
    started.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.faults() == []


def texts(browser, selector):
    return browser.value(f"[...document.querySelectorAll({selector!r})].map((one) => one.textContent)")


def point(browser, fraction, y=64):
    """On the window, that far along the timeline. The first lane is at 64."""
    box = browser.value("document.querySelector('canvas').getBoundingClientRect().toJSON()")
    return box["left"] + 148 + fraction * (box["width"] - 162), box["top"] + y


def painted(browser, kind="kernel", y=56, **where):
    """The share of a row of the timeline's pixels that have this kind's colour."""
    script = f"""{TWO_FRAMES}.then(() => {{
        const canvas = document.querySelector("canvas"), width = canvas.width - 162;
        const colour = parseInt(getComputedStyle(canvas).getPropertyValue("--{kind}").slice(1), 16) * 256 + 255;
        const pixels = new DataView(canvas.getContext("2d").getImageData(148, {y}, width, 1).data.buffer);
        return [...Array(width).keys()].filter((x) => pixels.getUint32(4 * x) === colour).length / width;
    }})"""
    share = browser.value(script, **where)
    browser.events[:] = [
        event for event in browser.events if "willReadFrequently" not in str(event)
    ]  # Our own reading.
    return pytest.approx(share, abs=0.02)


def test_the_timeline_draws_spans_and_memory_to_scale_in_light_and_dark(browser):
    backgrounds = set()
    for scheme in "light", "dark":
        browser.open(page(typical()), scheme=scheme)
        assert (painted(browser), painted(browser, "upload", 80)) == (0.4, 0.1)
        assert (painted(browser, "memory-used", 160), painted(browser, "memory-used", 115)) == (0.8, 0.4)
        backgrounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_timeline_answers_hovering_zooming_panning_and_picking(browser):
    browser.open(page(typical()))
    x, y = point(browser, 0.5)
    browser.mouse("Moved", x, y)
    assert texts(browser, "#tip > *") == ["map_exp", "kernel, 2.00 ms, 2.79 GiB, at 4.000 ms", f"{SLOW}  {SLOW.text}"]
    browser.mouse("Moved", *point(browser, 0.7, 140))
    assert texts(browser, "#tip > b") == ["32.0 MiB used"]
    browser.mouse("Wheel", x, y, deltaX=0, deltaY=-120, modifiers=2)
    assert (painted(browser), texts(browser, "#range")) == (0.4, ["5.00 ms shown"])
    browser.mouse("Pressed", x, y, button="left", clickCount=1)
    browser.mouse("Moved", *point(browser, 0.1), button="left")
    browser.mouse("Released", *point(browser, 0.1), button="left")
    assert painted(browser) == 0.6
    browser.value("""for (const one of document.querySelectorAll("#fit, [data-line='1']")) one.click()""")
    assert (painted(browser), painted(browser, "upload", 80)) == (0, 0.1)


def test_the_timeline_takes_200_000_spans(browser):
    spans = [Span("kernel", f"k{n % 7}", "cuda:0", "compute 0", n * 1e-5, 1e-5, 8, (SLOW,)) for n in range(200_000)]
    report = page(figures(seconds=4.0, spans=spans))
    browser.open(report)
    assert painted(browser) == 0.5 and len(report) < 4e6


def test_names_stay_text_in_the_page(browser):
    count = "document.querySelectorAll('*').length"
    browser.open(page(named("plain")))
    elements = browser.value(count)
    browser.open(page(named(HOSTILE)))
    assert browser.value(count) == elements
    browser.mouse("Moved", *point(browser, 0.5))
    assert set(texts(browser, "#tip > b, .card code, li, .finding p")) == {AS_TEXT, f"{AS_TEXT}({AS_TEXT})"}
    assert browser.value("document.querySelector('.kernel code').title") == AS_TEXT
    assert set(texts(browser, "pre")) == {AS_TEXT.replace(r"\n", "\n")}


def test_all_but_the_timeline_shows_with_no_scripts(browser):
    browser.open(page(typical()), scripts=False)
    shown = browser.value("document.body.innerText")
    assert all(text in shown for text in (SLOW.text, "1.50 TB/s", "75%", "Keep the data", "not timed", "JavaScript"))
    assert texts(browser, "pre") == [typical().kernels[0].source.expandtabs(4)]


def test_the_page_shows_what_was_not_measured_as_absent(browser):
    browser.open(page(untimed()))
    assert texts(browser, ".kernel .row > *")[3:] == ["-", "-", "-", "", "-"] and not texts(browser, ".bar")
    assert texts(browser, "dd")[:6] == ["-"] * 6 and texts(browser, ".tile strong")[1:3] == ["-"] * 2
    assert browser.faults() == []
    browser.open(page(figures()))
    assert texts(browser, ".empty") == ["No work was recorded."] and not texts(browser, "section")


def test_in_a_notebook_the_page_runs_apart_from_what_is_around_it(browser):
    browser.open(f"<!DOCTYPE html><meta charset=utf-8>{embedded(named(HOSTILE))}")
    assert painted(browser, contextId=browser.seen("Runtime.executionContextCreated")[-1]["context"]["id"]) == 1
    assert browser.value("[document.styleSheets.length, document.querySelector('iframe').contentDocument]") == [0, None]
    assert texts(browser, "pre") == [table(named(HOSTILE))]


def test_a_profile_prints_saves_and_shows_itself(device, tmp_path):
    x = fnp.arange(256, dtype=np.float32)
    with fl.profile() as profile:
        result = np.asarray(x * 3 + 1)
    assert np.array_equal(result, np.arange(256) * 3 + 1)
    assert "result = np.asarray(x * 3 + 1)" in str(profile) and profile._repr_html_() == embedded(profile)
    for name in "a.json", "a.html":
        profile.save(tmp_path / name)
    assert sum(e["ph"] == "X" for e in strict((tmp_path / "a.json").read_text())["traceEvents"]) == len(profile.spans)
    assert f">{profile.kernels[0].name}<" in (tmp_path / "a.html").read_text("utf-8")


def run(folder, ending, *flags):
    (folder / "main.py").write_text(f"import os, numpy as np\nprint((np.arange(9000.0) * 2).sum())\n{ending}\n")
    return run_python("-m", "fuseline", "run", *flags, "main.py", cwd=folder, check=False, FUSELINE_MIN_GPU_ELEMENTS=0)


def test_the_command_reports_after_an_error_too(tmp_path):
    unfinished = "from fuseline.runtime import profiling; profiling.flush = lambda: [][0]"  # so its end fails as well
    done = run(
        tmp_path, f"os.chdir('..'); {unfinished}; 1 / 0", "--profile", "--profile-to=a.txt", "--profile-to=a.json"
    )
    error, _, report = done.stderr.partition("ZeroDivisionError: division by zero\n")
    assert (done.returncode, float(done.stdout)) == (1, (np.arange(9000.0) * 2).sum()) and error.count("File ") == 1
    assert report == (tmp_path / "a.txt").read_text("utf-8") and row_of(report, "main.py:2")
    assert "kernel" in {event.get("cat") for event in strict((tmp_path / "a.json").read_text())["traceEvents"]}


def test_the_command_prints_a_profile_that_it_could_not_save(tmp_path):
    (tmp_path / "out").mkdir()
    done = run(tmp_path, "os.rmdir('out')", "--profile-to", "out/a.html")
    assert done.returncode == 1 and row_of(done.stderr, "main.py:2") and "not saved" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--profile-to a.pdf", ".json"), ("--profile-to absent/a.txt", "folder"), ("--profile --compare", "distort")],
)
def test_the_command_refuses_bad_flags_before_the_script_runs(flags, cause, tmp_path):
    (tmp_path / "main.py").touch()
    done = CliRunner().invoke(app, ["run", *flags.split(), str(tmp_path / "main.py")])
    assert done.exit_code == 2 and cause in done.output
