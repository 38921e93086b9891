"""One pytest target for each architecture."""

load("//tools/gpu:archs.bzl", "GPU_ARCHS")

DEFAULT_ARCHS = ["cpu", "sm80", "sm90", "sm100"]

_MAIN = Label("//tools:pytest_main.py")

def opvet_test(
        name,
        srcs,
        deps = [],
        archs = DEFAULT_ARCHS,
        args = [],
        data = [],
        env = {},
        tags = [],
        exec_properties = {},
        arch_exec_properties = {},
        target_compatible_with = [],
        **kwargs):
    """Makes a test NAME_ARCH for each architecture, and a test_suite NAME of them all.

    Args:
      name: see above.
      srcs: the files that pytest collects. Their `opvet_device` fixture is of the architecture.
      deps: Python libraries other than opvet, torch and pytest.
      archs: "cpu" and GPU architectures. Bazel skips the target of a GPU that is absent.
      args: for pytest.
      data: files that the tests read, such as an opvet_operator_library or a conftest.py.
      env: environment variables.
      tags: for every target. Each also gets its architecture, and a GPU's gets "gpu".
      exec_properties: for every target.
      arch_exec_properties: by architecture, the properties that select its remote workers. A GPU
        that is not listed gets {"test.gpu": ARCH}.
      target_compatible_with: for every target.
      **kwargs: for py_test, such as size and shard_count.
    """
    if not srcs or not archs:
        fail("opvet_test {} needs at least one file in srcs and one name in archs".format(name))
    for arch in archs + arch_exec_properties.keys():
        if arch not in ["cpu"] + GPU_ARCHS:
            fail("opvet_test {}: {} is not one of cpu, {}".format(name, repr(arch), ", ".join(GPU_ARCHS)))

    for arch in archs:
        gpu = arch != "cpu"
        native.py_test(
            name = "{}_{}".format(name, arch),
            srcs = srcs + [_MAIN],
            main = _MAIN,
            args = ["--opvet-arch=" + arch] + ["$(rootpaths {})".format(src) for src in srcs] + args,
            data = data,
            # A CPU test does the same on a machine with a GPU.
            env = env if gpu else {"CUDA_VISIBLE_DEVICES": ""} | env,
            # "test." sends the run to the GPU's workers, and leaves the build elsewhere.
            exec_properties = exec_properties | arch_exec_properties.get(arch, {"test.gpu": arch} if gpu else {}),
            legacy_create_init = False,
            tags = tags + [arch] + (["gpu"] if gpu else []),
            target_compatible_with = target_compatible_with + (_needs_gpu(arch) if gpu else []),
            deps = deps + [Label("//tools:pytest_deps")],
            **kwargs
        )
    native.test_suite(
        name = name,
        tags = ["manual"] if "manual" in tags else [],
        tests = ["{}_{}".format(name, arch) for arch in archs],
        visibility = kwargs.get("visibility"),
    )

def _needs_gpu(arch):
    return select({
        Label("//tools/gpu:" + arch): [],
        "//conditions:default": [Label("//tools/gpu:absent")],
    })
