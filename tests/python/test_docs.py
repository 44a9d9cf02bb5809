"""The manual's examples, links and Python API reference."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import sparsevox
import sparsevox.pytorch

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
PCD_FILE = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n0 0 0\n1 2 3\n"


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\b.*?\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scan.pcd").write_text(PCD_FILE)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for block in find_code_blocks(page, "python"):
            (tmp_path / "example.py").write_text(block)
            runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


def test_rust_blocks_are_doctests():
    included_pages = re.findall(r'include_str!\("\.\./(.*)"\)', (ROOT / "src/doctests.rs").read_text())
    assert sorted(included_pages) == [page for page in sorted(PAGES) if find_code_blocks(page, "rust")]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("module", [sparsevox, sparsevox.pytorch], ids=lambda module: module.__name__)
def test_api_reference_lists_every_export(module):
    documented_names = re.findall(r"`(?:sparsevox\.pytorch\.)?(\w+)[`(]", PAGES["docs/python-api.md"])
    assert sorted(set(module.__all__) - set(documented_names)) == []
