load("%{toolchain_bzl}", "python_toolchain")

package(default_visibility = ["//visibility:public"])

# Lists every package's version. As a test's data, it reruns the test when one changes.
exports_files(["environment.json"])

py_runtime(
    name = "runtime",
    interpreter_path = "%{interpreter}",
    python_version = "PY3",
    stub_shebang = "#!%{interpreter}",
)

python_toolchain(
    name = "runtimes",
    runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

cc_library(
    name = "libtorch",
    hdrs = glob(["torch_include/**"]),
    defines = [
        # The layout of at::RecordFunction depends on NDEBUG, and torch's releases define it.
        "NDEBUG",
        "_GLIBCXX_USE_CXX11_ABI=%{cxx11_abi}",
    ],
    includes = [
        "torch_include",
        "torch_include/torch/csrc/api/include",
    ],
    # The libraries stay in place, because they find their own dependencies by relative paths.
    linkopts = [
        "-L%{torch}/lib",
        "-Wl,-rpath,%{torch}/lib",
        # libtorch.so has no symbols, but loads the backends.
        "-Wl,--push-state,--no-as-needed,-ltorch,--pop-state",
        "-ltorch_cpu",
        "-lc10",
        "-fopenmp",
    ],
)

# For extension modules: Python.h, and torch's own pybind11 and type casters.
cc_library(
    name = "torch_python",
    hdrs = glob(["python_include/**/*.h"]),
    includes = ["python_include"],
    linkopts = ["-ltorch_python"],
    deps = [":libtorch"],
)
