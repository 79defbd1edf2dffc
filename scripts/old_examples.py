#!/usr/bin/env python3
"""Run every Python example in the README and the docs of an earlier commit on the fuseline that is installed.

    python scripts/old_examples.py            those of version 0.1.0
    python scripts/old_examples.py COMMIT

The pages come from git, so the checkout must have that commit.
The exit status is 1 if an example fails or prints nothing.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION_0_1_0 = "f8d55e5"


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def examples(commit):
    for page in git("ls-tree", "-r", "--name-only", commit, "README.md", "docs").splitlines():
        if page.endswith(".md"):
            text = git("show", f"{commit}:{page}")
            for block in re.finditer(r"```python\n(.*?)```", text, re.S):
                yield page, 1 + text.count("\n", 0, block.start()), block[1]


def runs(code):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "example.py")).write_text(code, "utf-8")
        done = subprocess.run([sys.executable, script], cwd=folder, stdout=subprocess.PIPE, timeout=300)
    return done.returncode == 0 and bool(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", nargs="?", default=VERSION_0_1_0)
    commit = parser.parse_args().commit
    try:
        found = list(examples(commit))
    except subprocess.CalledProcessError:
        sys.exit(
            f"No example ran, because this checkout lacks {commit}. A shallow clone needs `git fetch --unshallow`."
        )
    passed = 0
    for page, line, code in found:
        passed += (ran := runs(code))
        print(f"{page}:{line} {'ran' if ran else 'FAILED'}", flush=True)
    print(f"{passed} of the {len(found)} examples of {commit} ran")
    return 0 if 0 < passed == len(found) else 1


if __name__ == "__main__":
    sys.exit(main())
