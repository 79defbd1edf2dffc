"""One of ONNX's own node tests for each operator. `scripts/onnx_suite.py` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "onnx_suite.py"


def test_only_the_listed_node_tests_fail_and_few_need_a_fallback():
    run = subprocess.run([sys.executable, SCRIPT, "--quick", "--device", "cpu"], capture_output=True, text=True)
    assert not run.returncode, run.stdout + run.stderr
    passed, in_kernels = map(float, re.findall(r"\(([\d.]+)%\)", run.stdout.splitlines()[-1]))
    assert passed >= 95 and in_kernels >= 85, run.stdout
