"""`opvet.lint`, the command, and the comments that waive a finding."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest

import opvet
from opvet._cli.main import main
from tests.lint.samples import FAULTY, HAZARD, SOUND, UNDECIDED, places

EXTRA = SOUND.replace("g, None", "g, None, None")


def test_the_text_of_a_finding(write, capsys):
    assert main(["lint", write("ops.py", FAULTY)]) == 1
    assert capsys.readouterr().out.startswith(
        "error[too-few-gradients] Scale: backward returns 1 gradient, and a call needs 2\n"
        "  --> ops.py:10:9\n"
        "   | return g\n"
        "   | ^\n"
        "  missing  `factor`\n"
        "  call     ops.py:13\n"
    )


def test_a_write_names_its_line_and_the_flag_that_leads_to_it(write):
    source = SOUND.replace("return x * factor", "ctx.flag = factor; return x * 2").replace(
        "return g, None", "return double(g, ctx.flag), None"
    )
    source += "def double(t, in_place):\n    return t.mul_(2) if in_place else t * 2\n"
    (finding,) = opvet.lint(write("ops.py", source)).findings
    assert (str(finding.location), finding.argument) == ("ops.py:10", "g")
    assert finding.notes == (("write", "ops.py:15"), ("when", "`factor` is true"))


@pytest.mark.parametrize(
    ("source", "flags", "status"),
    [
        (SOUND, [], 0),
        (FAULTY, [], 1),
        (FAULTY, ["--ignore", "too-few-gradients"], 0),
        (HAZARD, [], 0),
        (HAZARD, ["--strict"], 1),
        (UNDECIDED, ["--strict", "--verbose"], 0),
        (EXTRA, [], 0),
        (EXTRA, ["--select", "extra-gradients"], 1),
        (SOUND, ["--select", "extra-gradients"], 0),
        (SOUND + "def broken(:", [], 0),
        (SOUND + "def broken(:", ["--strict"], 1),
        ("", [], 0),
    ],
)
def test_exit_status(write, source, flags, status):
    assert main(["lint", *flags, write("ops.py", source)]) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ops.py", "missing.py"], "missing.py does not exist"),
        ([""], "a path is empty"),
        (["ops.py", "--ignore", "too-few-gradient"], "too-few-gradients"),
        (["ops.py", "--select", "everything"], "extra-gradients"),
    ],
)
def test_could_not_run(write, capsys, arguments, message):
    write("ops.py", FAULTY)
    assert main(["lint", *arguments]) == 2
    output = capsys.readouterr()
    assert (output.out, message in output.err) == ("", True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"paths": "missing"}, FileNotFoundError, "missing does not exist"),
        ({"paths": []}, ValueError, "at least one"),
        ({"paths": [3]}, TypeError, "not int"),
        ({"paths": ".", "select": ["nothing"]}, ValueError, "extra-gradients"),
        ({"paths": ".", "ignore": ["nothing"]}, ValueError, "nothing"),
    ],
)
def test_bad_arguments(write, arguments, error, message):
    with pytest.raises(error, match=message):
        opvet.lint(**arguments)


def test_the_summary_counts_what_was_decided(write, capsys):
    write("a.py", SOUND)
    write("b.py", UNDECIDED)
    main(["lint", "."])
    quiet = capsys.readouterr().out
    main(["lint", "--verbose", "."])
    assert "decided for 1 of 2 Functions" in quiet
    assert "b.py:3" not in quiet
    assert "b.py:3" in capsys.readouterr().out


def test_no_file_is_not_a_pass(write):
    assert [result.status for result in opvet.lint(".").results] == ["skipped"]


def test_json(write, capsys):
    main(["lint", "--format", "json", write("ops.py", FAULTY)])
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["code"], finding["argument"]) == ("too-few-gradients", "factor")


def test_excluded_in_pyproject(write):
    write("pyproject.toml", '[tool.opvet.lint]\nexclude = ["third_party/"]\n')
    write("third_party/ops.py", FAULTY)
    assert (main(["lint", "."]), main(["lint", "third_party"])) == (0, 1)


def test_known_findings_outlast_a_move_and_a_run_over_less(write):
    write("a.py", FAULTY)
    write("b.py", SOUND)
    known = ["--known", "known.json"]
    assert main(["lint", ".", *known, "--update-known"]) == 0
    assert main(["lint", "b.py", *known, "--update-known"]) == 0
    write("a.py", "\n" + FAULTY)
    assert main(["lint", ".", *known]) == 0
    write("b.py", FAULTY)
    assert main(["lint", ".", *known]) == 1


@pytest.mark.parametrize(
    ("old", "new", "is_waived"),
    [
        ("return g", "return g  # opvet: ignore[too-few-gradients]", True),
        ("return g", "return g  #opvet:ignore[bad-apply-call, too-few-gradients] legacy", True),
        ("return g", "return g  # noqa: E501  # opvet: ignore[too-few-gradients]", True),
        ("return g", "return (\n g  # opvet: ignore[too-few-gradients]\n)", True),
        ("x, 2)", "x, 2)  # opvet: ignore[too-few-gradients]", True),
        ("return g", "return g  # opvet: ignore[bad-apply-call]", False),
        ("return g", "return g  # opvet: ignore[]", False),
        ("return g", "return g; '# opvet: ignore[too-few-gradients]'", False),
        ("return x * factor", "return x  # opvet: ignore[too-few-gradients]", False),
    ],
)
def test_a_comment_waives_a_finding(write, old, new, is_waived):
    report = opvet.lint(write("ops.py", FAULTY.replace(old, new)))
    assert places(report) == ([] if is_waived else [("too-few-gradients", "ops.py:10")])


def test_a_comment_on_one_call_leaves_the_others(write):
    source = FAULTY.replace("x, 2)", "x, 2)  # opvet: ignore[too-few-gradients]")
    (finding,) = opvet.lint(write("ops.py", source + "Scale.apply(1, 2)\n")).findings
    assert ("call", "ops.py:14") in finding.notes


def test_leaves_the_collector_on(write):
    opvet.lint(Path(write("ops.py", FAULTY)))
    assert gc.isenabled()


def test_imports_neither_torch_nor_the_extension(write):
    program = (
        "import sys, opvet; from opvet._cli.main import main\n"
        "assert not opvet.lint('ops.py').ok and main(['lint', '.']) == 1\n"
        "heavy = ('torch', 'numpy', 'rich', 'jinja2', 'opvet._native', 'ops')\n"
        "sys.exit(' '.join(name for name in heavy if name in sys.modules) or 0)"
    )
    write("ops.py", FAULTY)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
