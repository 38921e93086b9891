"""The architectures that tests can ask for, and the flag that says which there are."""

load("@opvet_gpus//:host.bzl", "HOST_GPUS")

GPU_ARCHS = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]

_GpusInfo = provider("The GPUs that tests can run on.", fields = ["archs"])

def _gpus_flag_impl(ctx):
    choices = GPU_ARCHS + ["host", "none"]
    archs = []
    for value in ctx.build_setting_value:
        if value not in choices:
            fail("--{} takes {}, not {}".format(ctx.label, ", ".join(choices), repr(value)))
        archs += HOST_GPUS if value == "host" else [value]
    return [_GpusInfo(archs = archs)]

gpus_flag = rule(implementation = _gpus_flag_impl, build_setting = config.string_list(flag = True))

def _has_gpu_impl(ctx):
    return [config_common.FeatureFlagInfo(value = str(ctx.attr.arch in ctx.attr.flag[_GpusInfo].archs))]

# A config_setting can compare a whole list, but cannot ask whether it holds a value.
has_gpu = rule(
    implementation = _has_gpu_impl,
    attrs = {"arch": attr.string(), "flag": attr.label(providers = [_GpusInfo])},
)
