"""Each example gives the same output under `fuseline run` as under plain Python, given NumPy's random numbers."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"


def both(name, *args, folder):
    outputs = []
    for place, command in (("numpy", []), ("fuseline", ["-m", "fuseline", "run"])):
        (folder / place).mkdir()
        variables = {"FUSELINE_HOST_FALLBACK": "raise"}
        done = run_python(*command, EXAMPLES / name, *args, cwd=folder / place, **variables)
        outputs.append(done.stdout)
    assert outputs[0] == outputs[1]
    return outputs[0], [np.asarray(Image.open(path), int) for path in sorted(folder.glob("*/*.png"))]


def test_double_slit(tmp_path):
    _, (ours, theirs) = both("double_slit.py", "--size", 200, folder=tmp_path)
    assert ours.shape == (200, 200, 3) and ours[:, 120:].std() > 10 and np.abs(ours - theirs).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_reduce_colours(tmp_path, mode):
    y, x = np.mgrid[:120, :150]
    Image.fromarray(np.stack([x, 2 * y, x * y % 256], -1).astype(np.uint8)).convert(mode).save(tmp_path / "in.tiff")
    _, (ours, theirs) = both("reduce_colours.py", tmp_path / "in.tiff", "--colours", 5, folder=tmp_path)
    np.testing.assert_array_equal(ours, theirs)
    assert len(np.unique(ours.reshape(120 * 150, -1), axis=0)) == 5


def test_monte_carlo(tmp_path):
    table, _ = both("monte_carlo.py", "--paths", 40_000, "--steps", 12, folder=tmp_path)
    rows = [[float(cell) for cell in line.replace("±", " ").split()] for line in table.splitlines()[1:]]
    assert len(rows) == 7 and all(abs(formula - price) < 4 * error for _, formula, price, error, *_ in rows)


@pytest.mark.parametrize(("name", "text"), [("tiled_product", "e-0"), ("histogram", "b' '"), ("mandelbrot", "@@@@")])
def test_the_kernel_examples_run_and_print(name, text):
    assert text in run_python("-m", "fuseline", "run", EXAMPLES / f"{name}.py", FUSELINE_HOST_FALLBACK="raise").stdout


def test_serve():
    answers, _, _, batches, _, right, *_ = run_python(EXAMPLES / "serve.py").stdout.split()
    assert int(answers) == 898 and int(batches) < 400 and float(right.rstrip("%")) > 90


def test_recover_wave_speed():
    lines = run_python(EXAMPLES / "recover_wave_speed.py", "--size", 32, "--updates", 40).stdout.splitlines()
    first, *_, last = (int(line.split()[-1].rstrip("%")) for line in lines)
    assert first == 100 and last < 35
