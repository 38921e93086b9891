"""Small sources that several test files share."""

FAULTY = """\
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, g):
        return g

def scale(x):
    return Scale.apply(x, 2)
"""
SOUND = FAULTY.replace("return g\n", "return g, None\n")
HAZARD = FAULTY.replace("return g\n", "return g.mul_(2), None\n")
UNDECIDED = FAULTY.replace("return g\n", "return torch.ops.mine.scale_backward(g)\n")


def places(report):
    return [(finding.code, str(finding.location)) for finding in report.findings]
