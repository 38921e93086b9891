"""A repository of one .bzl file that forwards to Bazel's built-in rules."""

def _native_rules_repository_impl(ctx):
    macros = [
        "def {0}(**kwargs):\n    native.{0}(**kwargs)".format(rule)
        for rule in ctx.attr.rules
    ]
    ctx.file(ctx.attr.file, "\n".join([ctx.attr.extra] + macros) + "\n")
    ctx.file(ctx.path(ctx.attr.file).dirname.get_child("BUILD.bazel"))

native_rules_repository = repository_rule(
    implementation = _native_rules_repository_impl,
    attrs = {
        "extra": attr.string(doc = "Starlark to put first."),
        "file": attr.string(mandatory = True),
        "rules": attr.string_list(),
    },
)
