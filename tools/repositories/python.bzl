"""@opvet_python: an interpreter, its packages, and the headers and libraries of its torch."""

load(":execute.bzl", "execute", "host_python")

_REQUIRE_VERSION = "import sys; sys.version_info >= (3, 11) or sys.exit(f'{sys.executable} is {sys.version}')"

def _python_repository_impl(ctx):
    named = ctx.getenv("OPVET_PYTHON")
    python = named or host_python(ctx)
    execute(ctx, "find Python 3.11 or newer", [python, "-c", _REQUIRE_VERSION])
    if not named:
        execute(ctx, "make a virtual environment", [python, "-m", "venv", "venv"])
        python = ctx.path("venv/bin/python")
        ctx.watch(ctx.attr.requirements)
        execute(
            ctx,
            "install {}".format(ctx.attr.requirements),
            [python, "-I", "-m", "pip", "install", "--quiet", "-r", ctx.attr.requirements],
        )

    # Tests run with an empty environment, and -I sees the same packages that they will.
    description = execute(ctx, "inspect the torch of {}".format(python), [python, "-I", ctx.attr._describe])
    environment = json.decode(description)
    if named:
        # Installing or upgrading a package changes this listing, and so rebuilds and retests.
        ctx.path(environment["site_packages"]).readdir(watch = "yes")

    ctx.file("environment.json", description, executable = False)
    ctx.symlink(environment["torch"] + "/include", "torch_include")
    ctx.symlink(environment["python_include"], "python_include")
    ctx.template("BUILD.bazel", ctx.attr._build, executable = False, substitutions = {
        "%{cxx11_abi}": str(environment["cxx11_abi"]),
        "%{interpreter}": environment["interpreter"],
        "%{toolchain_bzl}": str(Label(":python_toolchain.bzl")),
        "%{torch}": environment["torch"],
    })

python_repository = repository_rule(
    implementation = _python_repository_impl,
    attrs = {
        "requirements": attr.label(mandatory = True),
        "_build": attr.label(default = ":python.BUILD"),
        "_describe": attr.label(default = ":describe_python.py"),
    },
)
