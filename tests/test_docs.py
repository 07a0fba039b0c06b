import re
import runpy

import pytest

from tests.helpers import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(path.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    """The pages' own assert statements are the checks."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    assert "assert " in code
    if "import torch" in code:
        pytest.importorskip("torch")
    (tmp_path / "page.py").write_text(code, "utf-8")
    runpy.run_path("page.py")


def test_the_api_reference_is_current():
    reference = runpy.run_path(ROOT / "docs/write_api.py")["reference"]
    assert (ROOT / "docs/api.md").read_text("utf-8") == reference(), "run python docs/write_api.py"


def test_links_lead_to_files():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w./-]+\.\w+|LICENSE)(?:#[\w-]+)?\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
