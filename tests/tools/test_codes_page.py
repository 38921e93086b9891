from opvet._model import catalogue
from tools import codes_page


def test_every_code_has_a_row_and_a_section():
    page = codes_page.page()
    for entry in map(catalogue.entry, catalogue.codes()):
        assert f"| [`{entry.code}`](#{entry.code}) | {entry.summary} |\n" in page
        assert f"## {entry.code}\n\n{entry.summary}\n\n{entry.explanation}\n" in page


def test_check_fails_until_the_page_is_written_and_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILD_WORKSPACE_DIRECTORY", str(tmp_path))
    (tmp_path / "docs").mkdir()
    assert codes_page.main(["--check"]) == 1
    assert codes_page.main([]) == 0
    assert codes_page.main(["--check"]) == 0
    (tmp_path / "docs/codes.md").write_text("edited")
    assert codes_page.main(["--check"]) == 1
    assert (tmp_path / "docs/codes.md").read_text() == "edited"
