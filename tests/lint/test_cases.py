"""The rules, on the programs in cases/."""

from pathlib import Path

import pytest

import opvet
from tests.lint import corpus


@pytest.mark.parametrize("program", corpus.programs(), ids=lambda program: program.name)
def test_finds_what_is_marked(program, tmp_path):
    program.write(tmp_path)
    report = opvet.lint(tmp_path)
    found = [
        (str(Path(f.location.path).relative_to(tmp_path)), f.location.line, f.severity, f.code)
        for f in report.findings
    ]
    assert sorted(found) == program.findings(), str(report)
    if program.raises:
        return
    places = [result.subject.rstrip(")").rpartition(f"{tmp_path}/")[2] for result in report.results]
    assert sorted(places[:-1]) == program.undecided(), str(report)
