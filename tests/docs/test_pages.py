"""The reader of pages, on which the other tests here rest."""

import pytest

from tests.docs.pages import PAGES, Page


@pytest.fixture
def page(tmp_path):
    def write(text, name="page.md"):
        (tmp_path / name).write_text(text)
        return Page(tmp_path / name)

    return write


def test_the_manual_is_there():
    assert {"README.md", "codes.md", "reports.md"} <= set(map(str, PAGES))


def test_a_program_keeps_the_pages_lines_and_leaves_out_fragments(page):
    text = "# T\n```python\na = 1\n```\n```py\nf(...)\n```\n- item\n  ```python\n  b = a\n  ```\n"
    lines = dict(enumerate(page(text).program().splitlines(), start=1))
    assert {number: line for number, line in lines.items() if line} == {3: "a = 1", 10: "b = a"}


def test_anchors_are_githubs(page):
    text = "# `[tool.opvet]`\n## PyTorch's op_db, *again*\n## Use\n## Use\n```sh\n# no\n```\n"
    assert page(text).anchors() == {"toolopvet", "pytorchs-op_db-again", "use", "use-1"}


def test_only_what_is_missing_is_broken(page):
    page("# There\n", "other.md")
    sound = "# Here\n[a](other.md#there) [b](#here) [c](https://example.org/x) `[d](code.md)`\n\n"
    broken = "| x |\n|---|\n| [e](gone.md) [f](other.md#gone) [g](#gone) ![h](gone.png) |\n"
    assert page(sound + broken).broken_links() == ["gone.md", "other.md#gone", "#gone", "gone.png"]
