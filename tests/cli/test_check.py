"""`opvet check`, and what all commands do on SIGTERM."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

KERNELS = """
import ctypes, os, time, torch
print("imported")

def crashes(x, weight):
    return x * weight if len(x) == 4 else ctypes.string_at(0)

def waits(x, weight):
    if len(x) != 4:
        os.write(2, f"waiting in {os.getpid()}\\n".encode())
        time.sleep(600)
    return overwrites(x, weight)

def overwrites(x, weight):
    x.detach().numpy()[0] += 1
    weight.detach().numpy()[0] += len(x) != 4
    return x * weight

def plain(x, weight): return x * weight
def off(x, weight): return x * weight + (len(x) != 4)

def inputs(rows=4, device="cpu"):
    return tuple(torch.randn(s, device=device, requires_grad=True) for s in [(rows, 3), 3])

example = inputs()
keywords = {"x": torch.ones(4, 3), "weight": torch.ones(3)}
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 3)

    def forward(self, x):
        return self.linear(x).relu()

def get_inputs(): return [torch.randn(4, 5)]
def get_init_inputs(): return [5]
"""
GENERATED = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        made = torch.nn.Linear(width, 3)
        self.weight, self.bias = made.weight, made.bias

    def forward(self, x):
        out = torch.nn.functional.linear(x, self.weight, self.bias).detach().relu()
        out[len(x) // BLOCK * BLOCK :] = -1
        return out
"""
SIZES = ("--vary", "sizes", "--max-cases", "2")


@pytest.fixture
def check(opvet, tmp_path, monkeypatch):
    """Gives the status, and the JSON report or else the error."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("kernels.py").write_text(KERNELS)

    def run(*words):
        done = opvet("check", *words, "--format=json")
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
                del sys.modules[name]
        return done.status, json.loads(done.out) if done.out else done.err

    return run


def found(report):
    return [(finding["code"], finding["argument"]) for finding in report["findings"]]


def script_of(report):
    return dict(report["findings"][0]["notes"])["script"]


@pytest.mark.parametrize(
    "words",
    [
        "kernels:off --inputs kernels:inputs --reference kernels:plain",
        "kernels.py:off --inputs example --reference plain",
        "./kernels.py::off --inputs kernels.py:keywords --reference plain --device cpu",
        "kernels:off --inputs inputs --reference plain --device cpu",
    ],
)
def test_each_way_to_name_things(check, words):
    status, report = check(*words.split(), "--only=reference", *SIZES)
    assert (status, found(report)) == (1, [("reference-mismatch", None)])
    assert report["findings"][0]["replay"].startswith(f"opvet check {words}")


def test_a_waiver_and_then_a_known_finding_hide_nothing_else(check):
    Path("pyproject.toml").write_text('[tool.opvet]\nignore = [{argument = "x", reason = "meant"}]')
    words = ["kernels:overwrites", "--inputs=inputs", "--only=mutation", *SIZES, "--known=k.json"]
    status, report = check(*words, "--update-known")
    waived = [(w["finding"]["argument"], w["kind"], w["reason"]) for w in report["waived"]]
    assert sorted(waived) == [("weight", "known", "not yet reviewed"), ("x", "ignored", "meant")]
    Path("pyproject.toml").unlink()
    status, report = check(*words)
    assert (status, found(report)) == (1, [("undeclared-mutation", "x")])


def test_an_update_records_the_finding_that_the_first_one_hid(check):
    words = ["kernels:overwrites", "--inputs=inputs", "--only=mutation", *SIZES, "--known=k.json"]
    check(*words, "--update-known")
    status, report = check(*words)
    assert (status, len(report["waived"])) == (0, 2)


def test_a_known_finding_that_is_gone_is_stale(check):
    words = ["kernels:overwrites", "--inputs=inputs", "--only=mutation", "--vary=none", "--known=k"]
    check(*words, "--update-known")
    Path("kernels.py").write_text(KERNELS.replace("+= 1", "+= 0"))
    assert found(check(*words)[1]) == [("stale-known-finding", "x")]


def test_a_crash_is_a_finding_whose_script_crashes(check):
    status, report = check(
        "kernels:crashes", "--inputs=inputs", "--only=alias", *SIZES, "--save=out"
    )
    assert (status, found(report)) == (1, [("crash", None)])
    assert "plain torch" in Path(script_of(report)).read_text()  # So it crashed when it was tried.


@pytest.mark.parametrize("as_with_a_gpu", [False, True])
def test_a_generated_kernel_is_checked_against_its_model(check, monkeypatch, as_with_a_gpu):
    if as_with_a_gpu:
        monkeypatch.setattr("opvet._engine.isolation.needs_new_interpreter", lambda: True)
    Path("1_problem.py").write_text(PROBLEM)
    Path("new.v2.py").write_text(f"{GENERATED}\nBLOCK = 4")
    words = ["new.v2.py", "--reference=1_problem.py", "--only=reference,backward"]
    status, report = check(*words, *SIZES, "--save=out")
    assert (status, found(report)) == (1, [("reference-mismatch", None)])
    assert "opvet" not in Path(script_of(report)).read_text()
    Path("new.v2.py").write_text(f"{PROBLEM}{GENERATED}\nBLOCK = 1")
    runpy.run_path(script_of(report), run_name="__main__")
    status, report = check(
        "new.v2.py", "--only=reference,backward", "--vary=values,dtypes", "--max-cases=8"
    )
    assert (status, found(report)) == (0, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kernels:plain", "--inputs is missing"),
        ("kernels.py", "kernels.py has no ModelNew"),
        ("no_list.py", "get_init_inputs must give a list"),
        ("absent.py:f --inputs x", "there is no such file"),
        ("absent:f --inputs x", "No module named 'absent'"),
        ("exits:f --inputs x", "importing exits raised SystemExit"),
        ("kernels:plian --inputs example", "Did you mean 'plain'?"),
        ("kernels:example --inputs example", "cannot be called"),
        ("kernels:plain --inputs os", "must give a tuple of arguments"),
        ("kernels:plain --inputs plain", "`x` needs a default"),
        ("torch:sin --inputs kernels:example", "itself rejected the example"),
        ("kernels:plain --inputs example --only gradiant", "Did you mean 'gradient'?"),
        ("kernels:plain --inputs example --device gpu", "cannot use the device 'gpu'"),
        ("kernels:plain --inputs example --max-seconds nan", "not a positive number"),
        ("kernels:plain --inputs example --save kernels.py/out", "cannot save reproducers"),
    ],
)
def test_what_cannot_run_is_status_2_with_the_cause(check, words, message):
    Path("exits.py").write_text("raise SystemExit(0)")
    Path("no_list.py").write_text(PROBLEM.replace("[5]", "None") + GENERATED)
    status, error = check(*words.split())
    assert status == 2 and message in error and "Traceback" not in error


def test_sigterm_writes_the_report_so_far_and_ends_the_child(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    words = "check kernels:waits --inputs inputs --only mutation,alias --vary sizes --format json"
    with subprocess.Popen(
        [sys.executable, "-m", "opvet", *words.split()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        child = next(int(line.split()[-1]) for line in process.stderr if "waiting" in line)
        # Once it sleeps, it has read all that the child sent.
        while Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] != "S":
            time.sleep(0.01)
        process.terminate()
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["incomplete"]) == (143, "interrupted")
    assert found(report) == [("undeclared-mutation", "x")]
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
