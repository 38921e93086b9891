"""@opvet_gpus: the architectures of this machine's GPUs, probed when the Bazel server starts."""

def _gpus_repository_impl(ctx):
    archs = []
    nvidia_smi = ctx.which("nvidia-smi")
    if nvidia_smi:
        result = ctx.execute([nvidia_smi, "--query-gpu=compute_cap", "--format=csv,noheader"])
        if result.return_code == 0:
            archs = ["sm" + line.strip().replace(".", "") for line in result.stdout.splitlines()]
    ctx.file("host.bzl", "HOST_GPUS = {}\n".format(archs), executable = False)
    ctx.file("BUILD.bazel", executable = False)

gpus_repository = repository_rule(implementation = _gpus_repository_impl, local = True)
