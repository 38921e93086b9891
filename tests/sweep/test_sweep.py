"""`opvet sweep` on a user's entries. tests/cli has the known findings and the exit status."""

import dataclasses
import json

import pytest

from opvet._cli.main import main
from opvet._model.errors import OpvetError
from opvet._sweep.cases import Database
from opvet._sweep.plan import Plan

pytest.importorskip("expecttest", reason="OpInfo needs it")

DATABASE = "tests.sweep.database:op_db"
PLAN = Plan(DATABASE, (), "cpu", ("float32",), ("gradient",), 5, False, 0, (0, 1))


def database(**changes):
    return Database(dataclasses.replace(PLAN, **changes))


def report_of(operator, **changes):
    chosen = database(operators=(operator,), **changes)
    (case,) = chosen.cases()
    return chosen.run(case)


def test_the_command_goes_on_after_a_crash(capsys):
    flags = ["--db", DATABASE, "--op", "crashes,faulty", "--dtype", "float32", "--format", "json"]
    assert main(["sweep", *flags, "--check", "gradient"]) == 1
    out, err = capsys.readouterr()
    crash, mismatch = json.loads(out)["findings"]
    assert (crash["code"], crash["subject"]) == ("crash", "crashes")
    assert (mismatch["code"], mismatch["subject"]) == ("gradient-mismatch", "faulty")
    assert mismatch["replay"].startswith("opvet sweep --op faulty --dtype float32 --db tests.")
    assert "0/2" in err


@pytest.mark.parametrize("operator", ["wrapped", "processed"])
def test_an_entry_chooses_the_results_that_count(operator):
    assert [result.status for result in report_of(operator).results] == ["passed"]


@pytest.mark.parametrize(("samples", "taken"), [(5, 5), (None, 8)])
def test_samples(samples, taken):
    (result,) = report_of("sound", samples=samples, checks=("alias",)).results
    assert result.detail.startswith(f"{taken} of {taken} samples")


def test_an_operator_that_rejects_its_samples_is_not_passed():
    (result,) = report_of("refuses").results
    assert result.status == "skipped"
    assert "not this one" in result.detail


def test_selection():
    cases = database(operators=("sound*",), dtypes=("float64", "bfloat16")).cases()
    assert list(map(str, cases)) == ["sound in float64", "sound.variant in float64"]


def test_shards_divide_the_cases():
    shards = [database(shard=(index, 3)).cases() for index in range(3)]
    assert sorted(map(len, shards)) == [2, 2, 3]
    assert {case for shard in shards for case in shard} == set(database().cases())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"operators": ("suond",)}, "suond.*sound"),
        ({"checks": ("gradeint",)}, "gradeint.*gradient"),
        ({"dtypes": ("float31",)}, "float31"),
        ({"dtypes": ("int8",)}, "no chosen operator supports"),
        ({"device": "abacus"}, "abacus"),
        ({"database": "nowhere:op_db"}, "cannot load nowhere:op_db"),
        ({"database": "math:pi"}, "not a list of OpInfo"),
    ],
)
def test_a_bad_plan_names_its_cause(changes, cause):
    with pytest.raises(OpvetError, match=cause):
        database(**changes).cases()
