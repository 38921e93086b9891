import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opvet import Report
from opvet._model.errors import OpvetError
from opvet._model.finding import Location
from opvet._report import known_file
from opvet._report.known_file import Entry
from opvet._report.triage import Triage
from tests.report.samples import finding

STORED = Path(__file__).absolute().parent / "stored/known-1.json"
FILE = Path("known.json")
GOOD = {"code": "crash", "subject": "add", "reason": "why"}


def entry(subject):
    return Entry(code="crash", subject=subject, reason="why")


def test_a_file_of_format_1_keeps_its_meaning():
    # Never rewrite the stored file to make this pass: users keep such files.
    shutil.copyfile(STORED, FILE)
    known = [
        finding(subject="Ste", argument="x"),
        finding(code="nonfinite-gradient", subject="asin", severity="warning", argument="input"),
        finding(code="too-few-gradients", subject="Rope", location=Location("src/rope.py", 9)),
    ]
    for dtype, new in [("bfloat16", []), ("float32", [known[1]])]:
        sifted = Triage("run", FILE).sift(Report(known, []), {"device": ["cpu"], "dtype": [dtype]})
        assert sifted.findings == new


def test_an_update_keeps_all_else_that_the_file_holds():
    shutil.copyfile(STORED, FILE)
    FILE.chmod(0o640)
    Path("link.json").symlink_to(FILE)
    known_file.update(Path("link.json"), [entry("add")], [])
    expected = json.loads(STORED.read_bytes())
    expected["findings"].append(GOOD)
    assert json.loads(FILE.read_bytes()) == expected
    assert "\N{MINUS SIGN}1" in FILE.read_text("utf-8")
    assert FILE.stat().st_mode & 0o777 == 0o640 and Path("link.json").is_symlink()


def test_an_update_that_changes_nothing_leaves_the_layout():
    shutil.copyfile(STORED, FILE)
    known_file.update(FILE, known_file.read(FILE), [entry("absent")])
    assert FILE.read_bytes() == STORED.read_bytes()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    shutil.copyfile(STORED, FILE)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OpvetError, match="No space left"):
        known_file.update(FILE, [entry("add")], [])
    assert FILE.read_bytes() == STORED.read_bytes()
    assert {path.name for path in Path().iterdir()} == {".git", FILE.name}


def test_shards_that_update_together_lose_nothing():
    entries = [entry(f"op{n}") for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda one: known_file.update(FILE, [one], []), entries))
    assert set(known_file.read(FILE)) == set(entries)


@given(st.text(st.characters(codec=None, exclude_categories=["Cs"]) | st.just("\udcff")))
def test_any_name_comes_back(name):
    FILE.unlink(missing_ok=True)
    known_file.update(FILE, [entry(name)], [])
    assert known_file.read(FILE) == [entry(name)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    FILE.write_text(STORED.read_text("utf-8"), encoding, newline="\r\n")
    assert known_file.read(FILE) == known_file.read(STORED)


def listing(*items):
    return json.dumps({"format_version": 1, "findings": items})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1 column 1"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        ("[]", 'must be an object with "format_version"'),
        ('{"format_version": 1}', 'a list of "findings"'),
        ('{"format_version": 2}', "has format_version 2, and this opvet reads the number 1"),
        ('{"format_version": 1, "findings": [], "findings": []}', "the key 'findings' twice"),
        (listing(GOOD, "add"), "entry 2: it must be an object"),
        (listing(GOOD | {"resaon": ""}), "unknown key 'resaon'. Did you mean 'reason'?"),
        (listing(GOOD | {"code": "crsh"}), "unknown code 'crsh'. Did you mean 'crash'?"),
        (listing(GOOD | {"severity": "warn"}), "unknown severity 'warn'"),
        (listing(GOOD | {"reason": " "}), '"reason" is empty'),
        (listing(GOOD | {"argument": 0}), '"argument" must be a string'),
        (listing(GOOD | {"when": {"dtype": ["a"]}}), '"when" must be an object of strings'),
        (listing({"code": "crash"}), '"subject" is missing'),
        (Report([], []).to_json(), "is a report"),
    ],
)
def test_a_mistake_is_named_and_the_file_is_not_overwritten(text, message):
    FILE.write_text(text)
    with pytest.raises(OpvetError) as raised:
        known_file.update(FILE, [entry("add")], [])
    assert message in str(raised.value) and FILE.name in str(raised.value)
    assert FILE.read_text() == text


values = st.recursive(
    st.sampled_from([None, 1, 1.5, "", "crash", "warning"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)
keys = st.sampled_from(["code", "subject", "severity", "path", "when", "found_by", "reason", "x"])


@given(st.dictionaries(keys, values, max_size=2))
def test_a_damaged_entry_is_refused_or_usable(damage):
    FILE.write_text(listing(GOOD | damage))
    try:
        triage = Triage("sweep", FILE)
    except OpvetError as error:
        assert "entry 1: " in str(error)
    else:
        triage.examined("add")
        report = triage.conclude(triage.sift(Report([finding(code="crash", subject="add")], [])))
        assert report.findings or report.waived
