"""What a MODULE.bazel uses to choose opvet's torch. See docs/bazel.md."""

load(":workspace.bzl", "opvet_repositories")

def _opvet_impl(ctx):
    # One build has one torch, so the root module alone chooses it.
    tags = [tag for module in ctx.modules if module.is_root for tag in module.tags.python]
    if len(tags) > 1:
        fail("opvet.python may be called once, and the root module calls it {} times".format(len(tags)))
    chosen = {"requirements": tags[0].requirements} if tags else {}
    opvet_repositories(register_toolchain = False, **chosen)
    return ctx.extension_metadata(reproducible = True)

opvet = module_extension(
    implementation = _opvet_impl,
    tag_classes = {
        "python": tag_class(attrs = {
            "requirements": attr.label(mandatory = True, doc = "What pip installs, torch included."),
        }),
    },
)
