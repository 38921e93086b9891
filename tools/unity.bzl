"""Joins C++ files into one translation unit."""

def _unity_source_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".cc")
    lines = ['#include "{}/{}"\n'.format(src.label.package, src.label.name) for src in ctx.attr.srcs]
    ctx.actions.write(output, "".join(lines))
    return [DefaultInfo(files = depset([output]))]

unity_source = rule(
    implementation = _unity_source_impl,
    attrs = {"srcs": attr.label_list(allow_files = [".cc"])},
)
