"""What the fork server imports, so that a new worker costs milliseconds and not seconds."""

import gc
import os

# The usual way to ask whether there is a GPU leaves CUDA unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A daemon may not have children.
gc.disable()

import torch  # noqa: E402

torch.compiler.reset()  # Imports Dynamo.
torch.compiler.list_backends()  # Imports AOTAutograd, and what else export needs.
# torch collects garbage often, and would walk all of its own modules each time.
gc.freeze()
gc.enable()
