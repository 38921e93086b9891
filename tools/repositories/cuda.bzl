"""@opvet_cuda: this machine's nvcc and its static runtime, if it has them."""

load("//tools/cuda:archs.bzl", "COMPILED_ARCHS")
load(":execute.bzl", "execute")

_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files(["version.txt"])

cc_library(
    name = "runtime",
    srcs = ["libcudart_static.a"],
    defines = ["OPVET_WITH_CUDA"],
    linkopts = ["-ldl", "-lpthread", "-lrt"],
    linkstatic = True,
)
"""

def _find_nvcc(ctx):
    named = ctx.getenv("OPVET_NVCC")
    if named:
        return None if named == "none" else named
    home = ctx.getenv("CUDA_HOME")
    found = ctx.path(home + "/bin/nvcc") if home else ctx.which("nvcc") or ctx.path("/usr/local/cuda/bin/nvcc")
    ctx.watch(found)
    return str(found) if found.exists else None

def _static_runtime(ctx, nvcc):
    # Toolkits differ in layout, and `nvcc` may be a script, so ask where it would link from.
    settings = ctx.execute([nvcc, "--dryrun", "-c", "-x", "cu", "/dev/null"]).stderr
    folders = [word[2:] for word in settings.replace('"', " ").split(" ") if word.startswith("-L")]
    for folder in folders:
        library = ctx.path(folder.strip() + "/libcudart_static.a")
        if library.exists:
            return library
    fail("{} has no libcudart_static.a in {}; --repo_env=OPVET_NVCC=none builds without it".format(nvcc, folders))

def _cuda_repository_impl(ctx):
    torch_cuda = json.decode(ctx.read(ctx.attr.python))["torch_cuda"]
    nvcc = _find_nvcc(ctx)
    version = execute(ctx, "run nvcc", [nvcc, "--version"]) if nvcc else ""
    if nvcc and torch_cuda and "release {}.".format(torch_cuda.partition(".")[0]) not in version:
        # buildifier: disable=print
        print("Building without CUDA kernels: {} does not fit torch's CUDA {}.".format(nvcc, torch_cuda))
        nvcc = None

    archs = []
    if nvcc:
        known = execute(ctx, "run nvcc", [nvcc, "--list-gpu-code"]).splitlines()
        archs = [arch for arch in COMPILED_ARCHS if "sm_{}".format(arch) in known]
        ctx.symlink(_static_runtime(ctx, nvcc), "libcudart_static.a")
    ctx.file("version.txt", version, executable = False)
    ctx.file("nvcc.bzl", "NVCC = {}\nNVCC_ARCHS = {}\n".format(repr(nvcc), archs), executable = False)
    ctx.file("BUILD.bazel", _BUILD if nvcc else "", executable = False)

cuda_repository = repository_rule(
    implementation = _cuda_repository_impl,
    attrs = {"python": attr.label(mandatory = True, doc = "@opvet_python's environment.json")},
    local = True,
)
