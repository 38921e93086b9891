"""A page's `python` fences run as one script, in an empty folder. A `py` fence is a fragment."""

import re
import runpy
import shlex

import pytest
import torch

from opvet._cli import main
from opvet._report import configuration, known_file
from tests.docs.pages import PAGES


def fences(language, containing):
    return [
        pytest.param(text, id=f"{page}:{line}")
        for page in PAGES
        for line, text in page.fences(language)
        if re.search(containing, text, re.MULTILINE)
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if page.program()], ids=str)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.file.stem}_page.py"
    script.write_text(page.program(), "utf-8")
    torch.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("text", fences("sh", "^opvet "))
def test_the_command_lines_are_accepted(text):
    for line in re.findall("^opvet .*", text.replace("\\\n", " "), re.MULTILINE):
        _, *arguments = shlex.split(re.split(r" (?:[|>]|&&)", line)[0], comments=True)
        assert main.parse(arguments).command == arguments[0]


@pytest.mark.parametrize("text", fences("toml", r"^\[+tool\.opvet"))
def test_the_configuration_is_accepted(text, tmp_path):
    (tmp_path / "pyproject.toml").write_text(text)
    assert configuration.find(tmp_path) != configuration.Configuration(tmp_path)


@pytest.mark.parametrize("text", fences("json", r'"format_version": \d+,\s+"findings"'))
def test_the_known_findings_are_accepted(text, tmp_path):
    (tmp_path / "known.json").write_text(text)
    assert known_file.read(tmp_path / "known.json")
