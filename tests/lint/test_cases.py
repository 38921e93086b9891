"""The rules, on the programs in cases/."""

from pathlib import Path

import pytest

import opvet
from opvet._lint import outline
from opvet._lint.entry import OPT_IN
from opvet._model import catalogue
from tests.lint import corpus

PROGRAMS = corpus.programs()


def _lint(program, folder):
    report = opvet.lint(folder)
    found = [
        (str(Path(f.location.path).relative_to(folder)), f.location.line, f.severity, f.code)
        for f in report.findings
    ]
    assert sorted(found) == program.findings(), str(report)
    if not program.raises:
        places = [r.subject.rstrip(")").rpartition(f"{folder}/")[2] for r in report.results[:-1]]
        assert sorted(places) == program.undecided(), str(report)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_finds_what_is_marked(program, tmp_path, monkeypatch):
    program.write(tmp_path)
    _lint(program, tmp_path)
    # Again as in a large file, whose functions are parsed one by one.
    monkeypatch.setattr(outline, "_MIN_FILE_CHARACTERS", 0)
    monkeypatch.setattr(outline, "_MIN_FUNCTION_LINES", 1)
    _lint(program, tmp_path)


def test_every_code_of_the_rules_has_a_faulty_case():
    rules = Path(outline.__file__).with_name("rules")
    text = "".join(path.read_text() for path in rules.glob("*.py"))
    emitted = {code for code in catalogue.codes() if f'"{code}"' in text}
    marked = {code for program in PROGRAMS for *_, code in program.findings()}
    assert marked == emitted - set(OPT_IN)
