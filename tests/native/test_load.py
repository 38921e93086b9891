import os
import sysconfig
from pathlib import Path

from opvet import _native
from opvet._cli.main import main


def test_the_extension_is_loaded_once():
    assert _native.load() is _native.load()


def test_bazels_extension_is_used_under_bazel_and_the_cached_one_otherwise():
    library = Path(_native.load().__file__)
    if "TEST_SRCDIR" in os.environ:
        assert library.is_relative_to(os.environ["TEST_SRCDIR"])
    else:
        assert sysconfig.get_config_var("SOABI") in library.parent.name


def test_the_build_command_prints_the_library(capsys):
    assert main(["build"]) == 0
    assert capsys.readouterr().out == f"{_native.load().__file__}\n"
