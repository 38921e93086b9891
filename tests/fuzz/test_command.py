"""The flags of `opvet fuzz`. An eager copy stands in for the stage."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opvet._cli.main import main
from opvet._fuzz import campaign

QUICK = "--family calls,buffers --stage compile"
WRONG = "staged.register_forward_hook(lambda module, args, result: result + 1)"
RAISES = "nn.Dropout(2)"

pytestmark = pytest.mark.usefixtures("no_shrinking")


@pytest.fixture
def seen(plant):
    """Gives the texts of the scripts that ran since it was last called."""
    plant(
        "import os, shutil, uuid",
        "os.makedirs('seen', exist_ok=True)",
        "shutil.copy(__file__, f'seen/{uuid.uuid4()}')",
    )

    def take():
        paths = list(Path("seen").iterdir())
        texts = sorted(path.read_text() for path in paths)
        for path in paths:
            path.unlink()
        return texts

    return take


def test_jobs_and_shards_run_the_same_programs(fuzz, seen):
    assert fuzz(f"{QUICK} --programs 4 --seed 3")[0] == 0
    whole = seen()
    assert len(whole) == 4
    fuzz("--stage compile --family buffers --family calls --programs 4 --seed 3 --jobs 2")
    assert seen() == whole
    for part in (1, 2):
        fuzz(f"{QUICK} --programs 4 --seed 3 --shard {part}/2")
    assert seen() == whole
    fuzz(f"{QUICK} --programs 4 --seed 4")
    assert seen() != whole


def test_a_finding_replays_alone(fuzz, plant):
    plant("if len(list(staged.buffers())) == 1:", f"    {RAISES}")
    [finding] = fuzz(f"{QUICK} --programs 20")[1]["findings"]
    text = Path(finding["location"]["path"]).read_text()
    _, again = fuzz(" ".join(shlex.split(finding["replay"])[2:]))
    assert again["results"][0]["detail"] == "1 failed"
    assert Path(again["findings"][0]["location"]["path"]).read_text() == text


def test_the_findings_do_not_depend_on_the_jobs(fuzz, plant):
    # Whichever job starts first is held up until another has failed.
    plant(
        "import os, time",
        "try:",
        "    os.mkdir('first')",
        "    while not os.path.exists('second'):",
        "        time.sleep(0.01)",
        "except FileExistsError:",
        "    os.makedirs('second', exist_ok=True)",
        RAISES,
    )
    [finding] = fuzz(f"{QUICK} --programs 6 --jobs 3")[1]["findings"]
    assert dict(finding["notes"])["seen"] == "in 6 programs"
    assert fuzz(f"{QUICK} --programs 6")[1]["findings"] == [finding]


def test_known_findings_do_not_fail_and_new_ones_do(fuzz, plant):
    plant(WRONG)
    words = f"{QUICK} --programs 4 --known known.json"
    assert fuzz(f"{words} --update-known")[0] == 0
    entries = json.loads(Path("known.json").read_text())["findings"]
    assert {entry["subject"] for entry in entries} == {"compile: wrong values"}
    status, report = fuzz(words)
    assert (status, report["findings"], report["results"][0]["detail"]) == (0, [], "4 known")
    plant(RAISES)
    assert fuzz(words)[0] == 1


def test_a_known_finding_covers_only_programs_with_its_features(fuzz, plant):
    plant(WRONG)
    entry = {"code": "stage-mismatch", "subject": "compile: wrong values", "reason": "planted"}
    document = {"format_version": 1, "findings": [entry | {"when": {"cond": "yes"}}]}
    Path("known.json").write_text(json.dumps(document))
    assert fuzz(f"{QUICK} --programs 1 --known known.json")[0] == 1


def test_the_configuration_is_honoured(fuzz, plant):
    plant(RAISES)
    Path("pyproject.toml").write_text('[tool.opvet]\nignore = ["stage-error"]\n')
    status, report = fuzz(f"{QUICK} --programs 2")
    assert (status, report["findings"]) == (0, [])


def test_other_formats(fuzz, plant, capsys):
    plant(RAISES)
    words = ["fuzz", *QUICK.split(), "--programs=2", "--jobs=1"]
    assert main(words) == 1
    text = capsys.readouterr().out
    assert "--> opvet-fuzz/compile_valueerror_in_init.py:1" in text
    assert "2 of 2 programs" in text
    assert main([*words, "--output", "report.xml"]) == 1
    assert ElementTree.parse("report.xml").find(".//failure") is not None


def test_the_time_budget_ends_the_run(fuzz, seen, monkeypatch):
    class Clock:
        """Ten seconds pass with each program."""

        def monotonic(self):
            return 10 * len(list(Path().glob("seen/*")))

    monkeypatch.setattr(campaign, "time", Clock())
    status, report = fuzz(f"{QUICK} --programs 1000000 --time 25")
    assert (status, report["results"][0]["detail"]) == (0, "3 passed")


def test_a_run_that_compared_nothing_does_not_pass(fuzz, plant):
    plant("torch._assert(False, 'buffers are not supported')")
    status, report = fuzz(f"{QUICK} --programs 2")
    assert (status, report["findings"]) == (2, [])
    assert report["results"][0]["detail"] == "2 unsupported"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--family bufers", "buffers"),
        ("--stage export", "unflatten"),
        ("--jobs 1000", "at most 256"),
        ("--out file/below", "cannot write to file/below"),
        ("--known absent.json", "absent.json"),
        ("--op absent:f", "cannot load absent:f"),
        ("--op tests.fuzz.operators:stuck --timeout 1", "first called, the process gave no answer"),
    ],
)
def test_bad_input_is_refused(fuzz, capsys, words, message):
    Path("file").touch()
    assert main(["fuzz", "--jobs=1", *words.split()]) == 2
    assert message in capsys.readouterr().err
