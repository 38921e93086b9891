"""The real stages on real programs: nothing fails but by a known fault of PyTorch's.

Only Bazel collects this file, since the programs and the faults are those of the locked Hypothesis
and torch.
"""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest

from opvet._cli.main import main

PROGRAMS = 6


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the faults are those of 2.13")
def test_seed_0(tmp_path, capsys):
    out = os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR", tmp_path)
    known = Path(__file__).with_name("known_findings.json")
    words = [f"--programs={PROGRAMS}", "--seed=0", "--jobs=1", f"--known={known}", f"--out={out}"]
    status = main(["fuzz", *words, "--format=json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["findings"]) == (0, [])
    assert [result["status"] for result in report["results"]] == ["passed"] * 3
