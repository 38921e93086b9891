"""Running programs from repository rules."""

# A CUDA build of torch is several gigabytes to download.
_TIMEOUT_SECONDS = 3600

def execute(ctx, purpose, command):
    """Runs a program, and fails if it does.

    Args:
      ctx: the repository's context.
      purpose: completes the error "could not ...".
      command: the program and its arguments.

    Returns:
      The program's standard output.
    """
    ctx.report_progress(purpose)
    result = ctx.execute(command, timeout = _TIMEOUT_SECONDS)
    if result.return_code != 0:
        fail("could not {}:\n{}{}".format(purpose, result.stdout, result.stderr))
    return result.stdout

def host_python(ctx):
    return ctx.which("python3") or fail("python3 is not on PATH")
