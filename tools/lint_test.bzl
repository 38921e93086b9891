"""`opvet lint` as a test."""

_MAIN = Label("//python:opvet/__main__.py")

def opvet_lint_test(name, srcs, data = [], args = [], size = "small", **kwargs):
    """Makes a test that fails if `opvet lint` finds an error. It builds no C++ and needs no GPU.

    Args:
      name: of the test.
      srcs: the Python files to lint. Calls are looked for in all of them.
      data: files that are only read: modules that srcs import, a pyproject.toml, known findings.
      args: for `opvet lint`, such as "--strict".
      size: for py_test.
      **kwargs: for py_test, such as tags.
    """
    if not srcs:
        fail("opvet_lint_test {} needs at least one file in srcs".format(name))
    native.py_test(
        name = name,
        size = size,
        srcs = [_MAIN],
        main = _MAIN,
        args = ["lint"] + ["$(rootpaths {})".format(src) for src in srcs] + args,
        data = srcs + [file for file in data if file not in srcs],
        # Empty __init__.py files would turn plain folders into packages.
        legacy_create_init = False,
        deps = [Label("//python:without_extension")],
        **kwargs
    )
