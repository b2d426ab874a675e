"""The shape of the source, which docs/design.md describes."""

import subprocess
import sys

import pytest
from ranks import ROOT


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
