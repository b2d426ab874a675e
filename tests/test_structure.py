"""The shape of the source, which docs/design.md describes."""

import re
from pathlib import Path

from ranks import ROOT

SOURCE = ROOT / "swaprt"


def text(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*.py"))


def test_imports_go_one_way(monkeypatch):
    from importlinter.cli import lint_imports

    monkeypatch.chdir(ROOT)
    assert lint_imports(no_cache=True) == 0


def test_no_package_has_more_than_a_sixth_of_the_source():
    sizes = {path.name: text(path).count("\n") for path in SOURCE.glob("*/")}
    assert max(sizes.values()) <= text(SOURCE).count("\n") / 6, sizes


def test_any_is_rare():
    source = text(SOURCE)
    assert len(re.findall(r"\bAny\b", source)) < 30 * source.count("\n") / 1000
