"""Checks a sound kernel and a faulty one: tools/bazel run //examples:first_check"""

import torch
from absl import app

import opvet
from csrc.ops.rms_norm.ops import rms_norm
from examples.faulty_softmax.ops import faulty_softmax


def main(_argv: list[str]) -> None:
    torch.manual_seed(0)

    print("A sound RMS norm (csrc/ops/rms_norm):\n")
    x = torch.randn(32, 128, requires_grad=True)
    weight = torch.randn(128, requires_grad=True)
    sound = opvet.check(rms_norm, (x, weight), raise_exception=False)
    print(sound)

    print("\nA softmax that overwrites its input (examples/faulty_softmax):\n")
    logits = torch.randn(4, 100)
    faulty = opvet.check(faulty_softmax, (logits, 0.7), raise_exception=False)
    print(faulty)

    caught = any(finding.code == "undeclared-mutation" for finding in faulty.findings)
    if not (sound.ok and caught):
        raise SystemExit("expected the RMS norm to pass and the softmax's write to be found")


if __name__ == "__main__":
    app.run(main)
