import io
import json
import sys
from pathlib import Path

import pytest

from opvet import Report
from opvet._model.errors import OpvetError
from opvet._report.destination import Destination
from tests.report.samples import finding, full_report


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "environment", "coloured"),
    [
        (Terminal, {}, True),
        (Terminal, {"NO_COLOR": ""}, True),
        (Terminal, {"NO_COLOR": "0"}, False),
        (Terminal, {"TERM": "dumb"}, False),
        (io.StringIO, {}, False),
    ],
)
def test_colour_is_for_a_terminal_that_wants_it(monkeypatch, stream, environment, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in ({"TERM": "xterm"} | environment).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", stream())
    Destination().write(full_report())
    assert ("\x1b" in sys.stdout.getvalue()) == coloured
    Destination(file=Path("report.txt")).write(full_report())
    assert Path("report.txt").read_text() == f"{full_report()}\n"


def test_a_stream_that_lacks_a_letter_spells_it_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    Destination().write(Report([finding(subject="Größe")], []))
    assert rb"Gr\xf6\xdfe" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("given", "name", "chosen"),
    [
        (None, "r.HTML", "html"),
        (None, "r.xml", "junit"),
        (None, "r", "text"),
        ("sarif", "r.json", "sarif"),
    ],
)
def test_the_suffix_chooses_the_format_unless_one_is_given(given, name, chosen):
    assert Destination(given, Path(name)).format == chosen


def test_a_file_is_where_it_was_named_and_the_verdict_goes_to_stderr(
    repository, monkeypatch, capsys
):
    destination = Destination(file=Path("report.json"))
    monkeypatch.chdir(repository / ".git")
    destination.write(full_report())
    assert json.loads((repository / "report.json").read_text())["ok"] is False
    out, err = capsys.readouterr()
    assert not out and err.startswith("FAILED: 1 error") and err.endswith("report.json\n")


@pytest.mark.parametrize(
    ("name", "cause"), [(".git", "it is a folder"), ("no/r", "no such folder")]
)
def test_a_bad_file_is_refused_before_the_work(name, cause):
    with pytest.raises(OpvetError, match=cause):
        Destination(file=Path(name))


def test_a_report_that_cannot_be_written_after_all_is_not_lost(capsys):
    Path("out").mkdir()
    destination = Destination(file=Path("out/report.html"))
    Path("out").rmdir()
    with pytest.raises(OpvetError, match="No such file or directory"):
        destination.write(full_report())
    assert str(full_report()) in capsys.readouterr().err
