import json
import os
import re
import subprocess
import sys

import pytest

import fuseline as fl

from support import run_python


def fuseline(*args, **options):
    return run_python("-m", "fuseline", *args, **options)


def test_only_the_script_and_its_neighbours_get_fuseline(write, tmp_path):
    library = "import numpy as np\ndef total(a): return np.asarray(a).sum(), np.ones(2)"
    write("project/env/site-packages/installed.py", library)
    write("elsewhere/distant.py", library)
    write("project/beside.py", "from numpy import zeros\nfrom numpy.linalg import inv\nimport numpy.fft as fft")
    write("project/package/inner.py", "import numpy.random")
    script = write(
        "project/main.py",
        """
        import json, pickle, sys
        import numpy as np
        from numpy.testing import assert_allclose
        from numpy.typing import NDArray
        import beside, distant, installed, package.inner
        class Mine: pass
        a: NDArray[np.float64] = np.arange(10000.0) * 2
        total, theirs = installed.total(a)
        assert isinstance(theirs, np.ndarray) and total == a.sum() and type(pickle.loads(pickle.dumps(Mine()))) is Mine
        assert_allclose(a[:2] + theirs, [1, 3])
        made = [a, beside.zeros(1), beside.inv(np.eye(2)), beside.fft.fft(a), package.inner.numpy.random.rand(2)]
        made += [theirs, distant.total(a)[1]]
        print(json.dumps([[type(x).__module__ for x in made], __name__, a.mean(), {"top": a.max()}], indent=1))
        """,
    )
    paths = [str(tmp_path / "elsewhere"), str(tmp_path / "project/env/site-packages"), *sys.path]
    printed = json.loads(
        fuseline("run", script, PYTHONPATH=os.pathsep.join(paths), FUSELINE_MEMORY_LIMIT="1GiB").stdout
    )
    assert printed == [["fuseline.numpy"] * 5 + ["numpy"] * 2, "__main__", 9999.0, {"top": 19998.0}]


def test_arguments_and_the_exit_code_pass_through(write):
    script = write("main.py", "import sys\nprint(sys.argv[1:])\nsys.exit(7)")
    arguments = ["--compare", "-x", "--", "two words", "--help", ""]
    done = fuseline("run", script, *arguments, check=False)
    assert (done.stdout.strip(), done.returncode) == (str(arguments), 7)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("np.ones(5000) + np.ones(3)", "could not be broadcast"),
        (
            "unread = np.ones(5000)[np.arange(5000) + 1]",
            r'(?s)main.py", line 2.*index 5000 is out of|index 5000 is out of .* at main.py:2',
        ),
        ("def (", "SyntaxError"),
        ("raise SystemExit('gave up')", "gave up"),
    ],
)
def test_errors_are_the_scripts(write, code, message):
    done = fuseline("run", write("main.py", f"import numpy as np\n{code}"), check=False)
    assert done.returncode == 1 and re.search(message, done.stderr) and "typer" not in done.stderr


def test_bad_commands_get_a_message_and_no_traceback(write):
    script = write("main.py", "print('ran')")
    cases = [(["run", "missing.py"], {}, "missing.py"), (["run", "--device", "metal", script], {}, "metal")]
    for args, variables, message in [*cases, (["run", script], {"FUSELINE_FUSION": "maybe"}, "FUSELINE_FUSION")]:
        done = fuseline(*args, check=False, **variables)
        assert done.returncode and message in done.stderr and "Traceback" not in done.stderr and not done.stdout


def test_compare_gives_both_runs_the_input_and_prints_the_speed_up(write):
    script = write("main.py", "import numpy as np\nprint(np.arange(int(input())).sum())")
    command = [sys.executable, "-m", "fuseline", "run", "--compare", script]
    done = subprocess.run(command, input="10000", capture_output=True, text=True, check=True)
    assert done.stdout == "49995000\n" and re.search(r"speed-up [\d.]+x. The printed output is the same", done.stderr)
    assert (
        "differs"
        in fuseline(
            "run", "--compare", write("main.py", "import numpy\nprint(hasattr(numpy.ones(1 << 20), '_storage'))")
        ).stderr
    )
    failing = fuseline("run", "--compare", write("main.py", "raise SystemExit(3)"), check=False)
    assert failing.returncode == 3 and "no speed-up" in failing.stderr


def test_compare_draws_numpys_random_numbers(write):
    script = write("main.py", "import numpy as np\nprint(np.random.default_rng(0).random(50_000)[-1])")
    assert "output is the same" in fuseline("run", "--compare", script).stderr


def test_version():
    assert fuseline("--version").stdout.split() == ["fuseline", fl.__version__]


def test_devices():
    assert [line.split()[0] for line in fuseline("devices").stdout.splitlines()] == list(map(str, fl.devices()))
    listed = json.loads(fuseline("devices", "--json", "--all").stdout)
    assert [info["name"] for info in listed] == [info.name for info in fl.devices(all=True)]


def test_cache(write, tmp_path):
    folder = {"FUSELINE_CACHE_DIR": tmp_path}
    script = write("main.py", "import numpy as np\nprint(np.ones(5_000_000) + 1)")
    fuseline("run", script, **folder)
    assert ": 1 kernels" in fuseline("cache", **folder).stdout
    assert "Deleted 1" in fuseline("cache", "clear", **folder).stdout
    assert ": 0 kernels" in fuseline("cache", "info", **folder).stdout and script.exists()
