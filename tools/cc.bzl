"""C++ and CUDA libraries that use libtorch."""

load("@opvet_cuda//:nvcc.bzl", "NVCC")
load("//tools/cuda:objects.bzl", "cuda_objects")
load(":unity.bzl", "unity_source")

COPTS = [
    "-std=c++20",
    "-fvisibility=hidden",
    # at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
    "-fopenmp",
]

def torch_library(name, srcs, deps = [], copts = [], nvcc_copts = [], unity = False, **kwargs):
    """A cc_library that links libtorch.

    Args:
      name: the cc_library's name.
      srcs: .cc, .cu, .h and .cuh files. Without nvcc the .cu files are left out; with it,
        OPVET_WITH_CUDA is defined here and in all that depends on this.
      deps: other cc_library targets.
      copts: for the C++ compiler.
      nvcc_copts: for nvcc.
      unity: whether the .cc files are one translation unit, which reads torch's headers once.
      **kwargs: for cc_library.
    """
    headers = [src for src in srcs if src.endswith((".h", ".cuh"))]
    cuda = [src for src in srcs if src.endswith(".cu")]
    compiled = [src for src in srcs if src not in headers + cuda]
    deps = deps + [Label("@opvet_python//:libtorch")]
    if unity:
        unity_source(name = name + "_unity", srcs = compiled, visibility = ["//visibility:private"])
        kwargs["textual_hdrs"] = compiled
        compiled = [name + "_unity"]
    if cuda and NVCC:
        deps = deps + [Label("@opvet_cuda//:runtime")]
        cuda_objects(
            name = name + "_cuda",
            srcs = cuda,
            hdrs = headers,
            copts = nvcc_copts,
            deps = deps,
            testonly = kwargs.get("testonly"),
            visibility = ["//visibility:private"],
        )
        compiled.append(name + "_cuda")
    native.cc_library(
        name = name,
        srcs = compiled,
        hdrs = headers,
        copts = COPTS + copts,
        linkstatic = True,
        deps = deps,
        **kwargs
    )
