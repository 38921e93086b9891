import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder. A keyword such as a_py becomes the file a.py there."""

    def start(*arguments, wait=True, **files):
        for name, text in files.items():
            (tmp_path / ".".join(name.rsplit("_", 1))).write_text(textwrap.dedent(text))
        command = [sys.executable, *arguments]
        if wait:
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input="in")
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=tmp_path, text=True, **pipes)

    return start
