import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    return Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])


@pytest.fixture(scope="session")
def shell(checkout):
    """Runs a command as the user would, without what Bazel has added to the environment."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "RUNFILES"))}

    def shell(*command, cwd=checkout, status=0, **variables):
        result = subprocess.run(
            command,
            cwd=cwd,
            env=clean | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    return shell
