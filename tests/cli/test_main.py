import argparse
import os
import subprocess
import sys

import pytest

from opvet._cli import explain, flags
from opvet._model import catalogue
from opvet._model.errors import OpvetError


def test_explain_lists_every_code(opvet):
    run = opvet("explain")
    assert run.status == 0
    assert tuple(line.split()[0] for line in run.out.splitlines()) == catalogue.codes()


def test_explain_prints_a_page(opvet):
    entry = catalogue.entry("undeclared-alias")
    page = f"undeclared-alias: {entry.summary}\n\n{entry.explanation}\n"
    assert opvet("explain", "undeclared-alias") == (0, page, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["lnit"], "invalid choice: 'lnit'"),
        (["explain", "gradient-mismach"], "Did you mean 'gradient-mismatch'?"),
        (["explain", "../codes/crash"], "unknown code '../codes/crash'"),
        (["lint", ".", "--format", "yaml"], "invalid choice: 'yaml'"),
        (["lint", ".", "--form", "json"], "unrecognized arguments: --form"),
        (["lint", ".", "--known", ""], "--known: the path is empty"),
        (["lint", "absent"], "absent does not exist"),
    ],
)
def test_a_bad_command_line_is_status_2_with_the_cause(opvet, arguments, message):
    run = opvet(*arguments)
    assert (run.status, run.out) == (2, "") and message in run.err


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (OpvetError("no \x1b[2J\n  two"), 2, "opvet explain: no \\x1b[2J\n  two\n"),
        (ZeroDivisionError("a \x1b[2J bug"), 2, "ZeroDivisionError: a \\x1b[2J bug"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_no_exception_is_mistaken_for_findings(opvet, monkeypatch, error, status, shown):
    def fail(options):
        raise error

    monkeypatch.setattr(explain, "run", fail)
    run = opvet("explain")
    assert run.status == status and shown in run.err


def test_a_reader_that_leaves_early_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        command = [sys.executable, "-m", "opvet", "explain"]
        run = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def test_flag_values():
    assert (flags.natural("0"), flags.positive("12"), flags.shard("2/3")) == (0, 12, (1, 3))
    assert flags.split("a, b") == ["a", "b"]


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((flags.natural, text) for text in ["-1", "1.5", "", str(2**63)]),
        (flags.positive, "0"),
        *((flags.shard, text) for text in ["0/2", "3/2", "2", "a/b"]),
    ],
)
def test_a_bad_flag_value_is_named(parse, text):
    with pytest.raises(argparse.ArgumentTypeError, match=f"'{text}' is not"):
        parse(text)
