"""A Python toolchain that needs no rules_python."""

def _python_toolchain_impl(ctx):
    return [platform_common.ToolchainInfo(
        py2_runtime = None,
        py3_runtime = ctx.attr.runtime[PyRuntimeInfo],  # buildifier: disable=native-py
    )]

python_toolchain = rule(
    implementation = _python_toolchain_impl,
    attrs = {"runtime": attr.label(mandatory = True)},
)
