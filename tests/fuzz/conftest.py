import json
import subprocess
import sys
from pathlib import Path

import pytest

from opvet._cli.main import main
from opvet._fuzz import script, shrink


@pytest.fixture
def fuzz(tmp_path, monkeypatch, capsys):
    """Runs the command, and gives its status and its JSON report. Reproducers go to `out`."""
    monkeypatch.chdir(tmp_path)

    def run(words):
        status = main(["fuzz", "--out=out", "--format=json", "--jobs=1", *words.split()])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def plant(monkeypatch):
    """Replaces the stage `compile` with an eager copy and some lines, which takes no time."""

    def replace(*lines):
        monkeypatch.setitem(script.STAGES, "compile", ["staged = Model()", *lines])

    return replace


@pytest.fixture
def no_shrinking(monkeypatch):
    monkeypatch.setattr(shrink, "_RUNS", 0)


@pytest.fixture
def reproduce():
    """Checks the form of a finding's reproducer, and runs it in a new interpreter."""

    def run(finding):
        path = finding["location"]["path"]
        text = Path(path).read_text()
        assert len(text.splitlines()) <= 60
        assert "import opvet" not in text and "from opvet" not in text
        assert text.startswith(f"# {finding['subject']}, on torch 2.")
        return subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)

    return run
