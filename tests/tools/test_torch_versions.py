import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

from tools import torch_versions

TORCH = importlib.metadata.version("torch")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_it.py").write_text("def test_right(): pass\ndef test_wrong(): assert False")
    (tmp_path / "requirements.lock").write_text("# Pins.\nrich==15.0.0\ntorch==2.13.0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch_versions, "_ROOT", tmp_path)
    monkeypatch.setenv("OPVET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.mark.parametrize(
    ("keyword", "status", "line"),
    [
        ("right", 0, f"PASSED torch {TORCH}: 1 passed, 0 failed, 0 skipped"),
        ("test", 1, f"FAILED torch {TORCH}: 1 passed, 1 failed, 0 skipped (exit status 1)"),
        ("none", 1, f"FAILED torch {TORCH}: 0 passed, 0 failed, 0 skipped (exit status 5)"),
    ],
)
def test_the_summary_names_the_torch_that_ran(keyword, status, line, capsys):
    assert torch_versions.main([sys.executable, "--", "-k", keyword]) == status
    assert capsys.readouterr().out.splitlines()[-1] == line


def test_an_interpreter_without_torch_fails_and_the_next_still_runs(capsys):
    assert torch_versions.main(["false", sys.executable, "--", "-k", "right"]) == 1
    *_, first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("FAILED") and "found no torch to test" in first
    assert second.startswith("PASSED")


def test_a_misspelt_version_is_refused_before_anything_runs(capsys):
    with pytest.raises(SystemExit, match="2"):
        torch_versions.main([sys.executable, "2.14"])
    output = capsys.readouterr()
    assert "'2.14' is neither a version such as" in output.err and not output.out


def test_an_environment_is_reused_only_if_it_is_complete_and_current(tmp_path, monkeypatch):
    installed, offline = [], True

    def run(command, check):
        if "venv" in command:
            Path(command[-1]).mkdir(parents=True, exist_ok=True)
        elif offline:
            raise subprocess.CalledProcessError(1, command)
        else:
            installed.extend(command[command.index("--quiet") + 1 :])

    monkeypatch.setattr(subprocess, "run", run)
    assert torch_versions.main(["2.14.1"]) == 1
    offline = False
    assert torch_versions.environment_with("2.14.1") == torch_versions.environment_with("2.14.1")
    assert installed == ["rich==15.0.0", "torch==2.14.1"]

    (tmp_path / "requirements.lock").write_text("rich==16.0.0\n")
    torch_versions.environment_with("2.14.1")
    assert installed[2:] == ["rich==16.0.0", "torch==2.14.1"]
