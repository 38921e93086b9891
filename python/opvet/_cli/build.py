"""Build the native extension for the installed torch now, rather than on first use."""

import argparse

from opvet import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Prints the path of the library. OPVET_CACHE_DIR names the cache, CXX the compiler, "
        "OPVET_NVCC the CUDA compiler (or none) and MAX_JOBS how many run at once."
    )


def run(options: argparse.Namespace) -> int:
    print(_native.load().__file__)
    return 0
