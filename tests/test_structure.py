"""The shape of the source, which docs/design.md describes."""

import re
import subprocess
import sys

import pytest
from ranks import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_imports_go_one_way(monkeypatch):
    from importlinter.cli import lint_imports

    monkeypatch.chdir(ROOT)
    assert lint_imports(no_cache=True) == 0


def test_the_manual_lists_every_patch():
    from swaprt.support import patches

    manual = (ROOT / "docs" / "design.md").read_text()
    assert [name for name in patches.TABLE if f"| `{name}` |" not in manual] == []


@pytest.mark.slow
def test_no_import_patches_anything():
    modules = "swaprt.pipeline, swaprt.integrations.transformers, swaprt.support.patches as patches"
    subprocess.run([sys.executable, "-c", f"import {modules}; assert not patches.in_force()"], check=True, timeout=120)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_and_path_in_the_manual_exists(page):
    text, broken = re.sub(r"```.*?```", "", page.read_text(), flags=re.S), []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        broken += [f"{file}#{anchor}"] * (not target.exists() or bool(anchor and anchor not in anchors_of(target)))
    for path in re.findall(r"`([a-z_]+/[\w/.]+\.(?:py|txt|ipynb))`", text):
        broken += [path] * (not any((folder / path).exists() for folder in (ROOT, ROOT / "swaprt")))
    assert not broken
