"""The README and the pages under docs/: their links resolve, and the README's config loads."""

import re
from pathlib import Path

import pytest

from pretrain.config.loader import load_config

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
CHANGELOG = ROOT / "CHANGELOG.md"
DOCS_PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose_of(page):
    """Code blocks are left out, because a comment in one looks like a heading."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def relative_links(page):
    """Each link's target file and its anchor, which is empty if the link has none."""
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", without_code):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """GitHub lowercases a heading, drops its punctuation, and turns its spaces into hyphens."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, CHANGELOG, *DOCS_PAGES], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = [
        (target, anchor)
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_readme_table_lists_every_docs_page_once():
    listed = re.findall(r"(?m)^\| \[[^\]]+\]\(docs/(\S+\.md)\)", prose_of(README))
    assert sorted(listed) == [page.name for page in DOCS_PAGES]


def test_readme_config_loads_and_uses_the_recipe(tmp_path):
    text = re.search(r"(?s)```yaml\n(.*?)```", README.read_text(encoding="utf-8"))[1]
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    config = load_config(str(tmp_path / "run.yaml"))
    assert (config.scaling_rules, config.model.size, config.train.tokens) == (True, 1e6, 3e6)
