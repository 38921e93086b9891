"""Test targets of this repository. Importing torch takes seconds, so there is one a folder."""

load("//tools:defs.bzl", "opvet_test")
load("//tools:testing.bzl", "DEFAULT_ARCHS")

def python_tests(name, srcs = None, gpu = False, deps = [], data = [], **kwargs):
    """An opvet_test with this repository's pytest configuration and tests.support.

    Args:
      name: for opvet_test.
      srcs: by default, every test file of the package.
      gpu: whether to run on each GPU architecture too.
      deps: for opvet_test.
      data: for opvet_test.
      **kwargs: for opvet_test.
    """
    opvet_test(
        name = name,
        srcs = srcs or native.glob(["**/test_*.py"]),
        archs = DEFAULT_ARCHS if gpu else ["cpu"],
        data = data + ["//:pyproject.toml"],
        deps = deps + ["//tests:support"],
        **kwargs
    )

def folders_with(pattern):
    """The folders of this package that hold a file that matches `pattern`, at any depth."""
    return sorted({path.partition("/")[0]: None for path in native.glob(["*/**/" + pattern])})
