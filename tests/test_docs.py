import re
from pathlib import Path

import pytest

import labkit

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text()


def test_the_api_page_lists_every_public_name():
    assert [name for name in labkit.__all__ if f"labkit.{name}" not in API] == []
    inner = [*labkit.tasks.__all__, *labkit.strategies.__all__, *labkit.widgets.__all__]
    assert [name for name in inner if f"`{name}" not in API] == []


def test_the_readme_lists_every_lesson():
    readme = (ROOT / "README.md").read_text()
    assert [path.name for path in (ROOT / "notebooks").glob("*.ipynb") if path.name not in readme] == []


@pytest.mark.parametrize("pattern", ["*.md", "docs/*.md", "notebooks/*.ipynb", "notebooks/[es]*/*.ipynb"])
def test_links_lead_somewhere(pattern):
    links = [
        (page, link) for page in ROOT.glob(pattern) for link in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text())
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
