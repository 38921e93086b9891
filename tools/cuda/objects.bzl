"""Compiles .cu files to objects that a cc_library takes as sources."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@opvet_cuda//:nvcc.bzl", "NVCC", "NVCC_ARCHS")

def _cuda_objects_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    flags = ctx.actions.args()
    flags.add("-ccbin", toolchain.compiler_executable)
    flags.add_all(["-std=c++20", "-O2", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"])
    flags.add_all(["-gencode=arch=compute_{0},code=sm_{0}".format(arch) for arch in NVCC_ARCHS])

    # The driver compiles this PTX for GPUs newer than any of the above.
    flags.add("-gencode=arch=compute_{0},code=compute_{0}".format(NVCC_ARCHS[-1]))
    flags.add("-I", ctx.label.workspace_root or ".")
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(depset(transitive = [context.includes, context.quote_includes]), before_each = "-I")
    flags.add_all(context.system_includes, before_each = "-isystem")
    flags.add_all(ctx.attr.copts)

    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/{}/{}.pic.o".format(ctx.label.name, source.path))
        ctx.actions.run(
            executable = NVCC,
            arguments = [flags, "-c", source.path, "-o", output.path],
            inputs = depset(
                [source, ctx.file._version] + ctx.files.hdrs,
                transitive = [context.headers, toolchain.all_files],
            ),
            outputs = [output],
            mnemonic = "CudaCompile",
            progress_message = "Compiling " + source.short_path,
            use_default_shell_env = True,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

cuda_objects = rule(
    implementation = _cuda_objects_impl,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = [".h", ".cuh"]),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_version": attr.label(default = "@opvet_cuda//:version.txt", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)
