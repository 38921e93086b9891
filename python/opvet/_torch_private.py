"""Every private torch name that opvet uses.

`_torch_private.tree_flatten` resolves on first use, and raises a clear error if this release of
torch has moved it. A test resolves every entry.
"""

import pkgutil
from typing import Any

import torch

from opvet._model.errors import OpvetError

NAMES = {
    # Nested containers.
    "tree_flatten_with_path": "torch.utils._pytree:tree_flatten_with_path",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    # Operators.
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "CUSTOM_OPS": "torch._library.custom_ops:OPDEFS",
    "resolve_packet": "torch._C:_jit_resolve_packet",
    "OP_DB": "torch.testing._internal.common_methods_invocations:op_db",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "parse_schema": "torch._C:parse_schema",
    "scoped_library": "torch.library:_scoped_library",
    "dispatch_dump": "torch._C:_dispatch_dump",
    "enable_record_function": "torch._C:_autograd._enable_record_function",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    # CUDA.
    "cuda_sleep": "torch.cuda:_sleep",
    "end_allocating_to_pool": "torch.cuda.memory:_cuda_endAllocateToPool",
    "release_pool": "torch.cuda.memory:_cuda_releasePool",
    # Fake tensors and tracing.
    "SIMPLE_REGISTRY": "torch._library.simple_registry:singleton",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "functorch_config": "torch._functorch.config:",
    "aot_function": "torch._functorch.aot_autograd:aot_function",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "disable_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "mode_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "mode_count": "torch._C:_len_torch_dispatch_stack",
    # autograd.Function.
    "BackwardCFunction": "torch.autograd.function:BackwardCFunction",
    "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "FunctionBase": "torch._C:_FunctionBase",
    # Dynamo. Those in torch._C do not import torch._dynamo.
    "set_eval_frame": "torch._C:_dynamo.eval_frame.set_eval_frame",
    "set_code_exec_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "FrameAction": "torch._C:_dynamo.eval_frame._FrameAction",
    "FrameExecStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "compile_context": "torch._guards:CompileContext.try_get",
    "dynamo_config": "torch._dynamo.config:",
    "register_bytecode_hook": "torch._dynamo.convert_frame:register_bytecode_hook",
    "reset_code": "torch._C:_dynamo.eval_frame.reset_code",
    "torch_function_all_disabled": "torch._C:_is_torch_function_all_disabled",
    # Tensors.
    "lazy_clone": "torch:_lazy_clone",
    "is_zero": "torch:_is_zerotensor",
    "is_cow_tensor": "torch._C:_is_cow_tensor",
    "preserve_version": "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "neg_view": "torch:_neg_view",
    "version_of": "torch._C:TensorBase._version.__get__",
    "base_of": "torch._C:TensorBase._base.__get__",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        value = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise _moved(NAMES[name]) from error
    return value


def attribute(owner: object, name: str) -> Any:
    """A private attribute of one of torch's objects, such as an operator's `_schema`."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _moved(f"{type(owner).__name__}.{name}") from error


def _moved(name: str) -> OpvetError:
    return OpvetError(
        f"torch {torch.__version__} has no {name}, which opvet relies on. "
        "Use a release of torch that this opvet supports, or a newer opvet."
    )
