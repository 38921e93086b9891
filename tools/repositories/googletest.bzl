"""@googletest, from conda-forge."""

load(":execute.bzl", "execute", "host_python")

# The last release that conda-forge built with GCC 12; later ones need a newer libstdc++.
_VERSION = "1.15.2"

_BUILD = """\
cc_library(
    name = "gtest_main",
    testonly = True,
    srcs = glob(["lib/*"]),
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _googletest_repository_impl(ctx):
    command = [host_python(ctx), ctx.attr._installer, "gtest==" + _VERSION]
    prefix = execute(ctx, "install GoogleTest", command).strip()
    for name in ["gtest", "gmock"]:
        ctx.symlink("{}/include/{}".format(prefix, name), "include/" + name)
    for name in ["gtest", "gtest_main", "gmock"]:
        library = "lib/lib{}.so.{}".format(name, _VERSION)
        ctx.symlink(prefix + "/" + library, library)
    ctx.file("BUILD.bazel", _BUILD, executable = False)

googletest_repository = repository_rule(
    implementation = _googletest_repository_impl,
    attrs = {"_installer": attr.label(default = "//tools:conda_packages.py")},
)
