import collections

import pytest

from opvet._cli.main import main

Run = collections.namedtuple("Run", "status out err")


@pytest.fixture
def opvet(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, at the top of an empty repository."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return Run(status, *capsys.readouterr())

    return run
