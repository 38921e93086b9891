import os
import sys
from pathlib import Path

import hypothesis
import pytest

# The same examples in every run, nothing stored, and no failure because the machine is busy.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")

# Programs that tests start import this tree, as the tests themselves do.
_ROOT = Path(__file__).absolute().parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(_ROOT / "python"), str(_ROOT), os.environ.get("PYTHONPATH")])
)
# Bazel sets this, and a script could then not import what lies beside it.
os.environ.pop("PYTHONSAFEPATH", None)


def pytest_collection_finish():
    """Keeps forks usable, whichever test comes first. See `child.can_differentiate`."""
    torch = sys.modules.get("torch")
    if torch and torch.version.cuda and not torch.cuda.is_available():
        torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def _seeded():
    if torch := sys.modules.get("torch"):  # The linter's tests do without it.
        torch.manual_seed(0)
