"""What `opvet sweep` makes of its worker's reports. The worker is scripted, to spare torch."""

import json
from pathlib import Path

import pytest

from opvet import Finding, Report, Result
from opvet._sweep import sweep
from opvet._sweep.plan import Case

UPDATE = ("--known", "known.json", "--update-known")


@pytest.fixture
def fates(monkeypatch):
    """By dtype, for one operator: a status, an exception, or why it could not be checked."""
    fates = {"float32": "passed", "bfloat16": "failed"}

    class Worker:
        def __init__(self, *arguments):
            self.greeting = [Case(0, "norm", dtype) for dtype in fates]

        def run(self, case):
            if isinstance(fate := fates[case.dtype], BaseException):
                raise fate
            if fate == "out of memory":
                return fate
            wrong = Finding(
                code="gradient-mismatch", severity="error", message="no", subject="norm"
            )
            return Report([wrong] * (fate == "failed"), [Result(str(case), "gradient", fate)])

        def close(self):
            pass

    monkeypatch.setattr(sweep, "Worker", Worker)
    return fates


def entries():
    return json.loads(Path("known.json").read_text())["findings"]


def test_text_has_a_table_of_counts_and_json_every_result(opvet, fates):
    run = opvet("sweep")
    assert run.status == 1
    assert ["gradient", "bfloat16", "0", "1", "0", "0"] in map(str.split, run.out.splitlines())
    results = json.loads(opvet("sweep", "--format", "json").out)["results"]
    assert [result["status"] for result in results] == ["passed", "failed"]


def test_a_fault_known_in_one_dtype_is_new_in_another(opvet, fates):
    assert opvet("sweep", *UPDATE).status == 0
    assert [entry["when"] for entry in entries()] == [{"device": "cpu", "dtype": "bfloat16"}]
    assert opvet("sweep", "--known", "known.json").status == 0
    fates["float32"] = "failed"
    assert opvet("sweep", "--known", "known.json").status == 1


@pytest.mark.parametrize(
    ("fate", "flags", "kept"),
    [
        ("passed", [], False),
        ("inconclusive", [], True),
        ("skipped", [], True),
        ("out of memory", [], True),
        ("passed", ["--samples", "1"], True),
        ("passed", ["--seed", "1"], True),
        ("passed", ["--check", "alias"], True),
        ("passed", ["--device", "cuda"], True),
    ],
)
def test_an_entry_goes_only_when_the_same_sweep_passes(opvet, fates, fate, flags, kept):
    opvet("sweep", *UPDATE)
    fates["bfloat16"] = fate
    opvet("sweep", *UPDATE, *flags)
    assert len(entries()) == kept


@pytest.mark.parametrize(
    ("fate", "status", "cause"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        ("out of memory", 2, "some operators could not be checked"),
    ],
)
def test_a_sweep_that_ends_early_reports_what_it_has_and_is_not_ok(
    opvet, fates, fate, status, cause
):
    fates["bfloat16"] = fate
    run = opvet("sweep", "--format", "json")
    report = json.loads(run.out)
    assert (run.status, report["ok"], report["incomplete"]) == (status, False, cause)
    assert len(report["results"]) == 1
