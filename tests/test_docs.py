import dataclasses
import re
from pathlib import Path

import pytest

import fuseline as fl

from support import run_python

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [(page, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]


@pytest.mark.parametrize(("page", "code"), BLOCKS, ids=[page.name for page, _ in BLOCKS])
def test_examples_in_the_docs_run_and_print(page, code, tmp_path):
    ran = run_python(code=code, cwd=tmp_path)
    assert ran.stdout and "JitWarning" not in ran.stderr


def links(page):
    for target in re.findall(
        r"\]\(([^)\s]+)\)", re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    ):
        if "://" not in target:
            path, _, heading = target.partition("#")
            yield (page.parent / path).resolve() if path else page, heading


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_readme_lists_every_page_and_no_link_is_broken():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
    found = [(page.name, target, heading) for page in PAGES for target, heading in links(page)]
    assert [link for link in found if not link[1].exists() or (link[2] and link[2] not in headings(link[1]))] == []


@pytest.mark.parametrize(("record", "page"), [(fl.Config, "settings.md"), (fl.stats(), "laziness.md")])
def test_every_setting_and_counter_is_documented(record, page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in text] == []
