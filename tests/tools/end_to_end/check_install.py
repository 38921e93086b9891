"""`pip install .` beside an installed torch, then a first use from another folder."""

import sys
import sysconfig

PROGRAM = """
import torch, opvet

@torch.library.custom_op("installed::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    x.data[0] += 1
    return 2 * x

def test_operators(opvet_device):
    x = torch.randn(8, device=opvet_device, requires_grad=True)
    assert opvet.check(torch.sin, (x,)).ok
    report = opvet.check(scale, (x,), only=["mutation"], raise_exception=False)
    assert [finding.code for finding in report.findings] == ["undeclared-mutation"]
"""


def test_the_installed_package_builds_itself_and_checks_an_operator(shell, checkout, tmp_path):
    venv = tmp_path / "venv"
    shell(sys.executable, "-m", "venv", venv)
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "installed.pth").write_text(sysconfig.get_path("purelib"))
    shell(venv / "bin/pip", "install", checkout)
    assert not (site / "torch").exists()
    assert not list(site.glob("opvet/**/csrc/ops")) and not list(site.glob("opvet/**/*.so"))

    (tmp_path / "test_operators.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "OPVET_CACHE_DIR": str(tmp_path / "cache")}
    assert "opvet: building" in shell(venv / "bin/python", "-m", "pytest", "-s", **options)
    (library,) = tmp_path.glob("cache/*/*.so")
    assert shell(venv / "bin/opvet", "build", **options) == f"{library}\n"
