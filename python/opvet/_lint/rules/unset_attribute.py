"""An attribute of ctx that is read is also set."""

import ast
import difflib
from collections.abc import Iterator

from opvet._lint.rules.fault import Fault
from opvet._lint.scopes import Scope
from opvet._lint.subject import Subject

# What every ctx has. Private names are left alone: torch and its decorators set several.
BUILT_IN = frozenset(
    [
        "apply",
        "apply_boxed",
        "apply_jvp",
        "dirty_tensors",
        "input_grad_buffers",
        "mark_dirty",
        "mark_non_differentiable",
        "mark_shared_storage",
        "materialize_grads",
        "maybe_clear_saved_tensors",
        "metadata",
        "name",
        "needs_input_grad",
        "next_functions",
        "non_differentiable",
        "output_grad_dtypes",
        "register_hook",
        "register_prehook",
        "requires_grad",
        "save_for_backward",
        "save_for_forward",
        "saved_for_forward",
        "saved_tensors",
        "saved_variables",
        "set_materialize_grads",
        "set_output_grad_dtype",
        "to_save",
    ]
)
TORCH_PRIVATE = (
    "__",
    "_dtype",
    "_fwd_used",
    "_forward_cls",
    "_raw_saved",
    "_materialize",
    "_autograd",
    "_compiled",
    "_get_",
    "_input_",
    "_is_",
    "_register",
    "_se",
    "_pt_",
)


def check(subject: Subject) -> Iterator[Fault]:
    use = subject.context
    if use.escaped or subject.is_base:
        return
    later = [subject.backward, subject.jvp] if subject.is_differentiable else []
    for trace in (subject.forward, *later):
        for name, stack in trace.attribute_reads.items():
            if name in use.attributes or name in BUILT_IN or name.startswith(TORCH_PRIVATE):
                continue
            if not _is_set_unseen(subject, name):
                close = difflib.get_close_matches(name, use.attributes, n=1)
                notes = [("hint", f"`ctx.{guess}` is set") for guess in close]
                message = f"`ctx.{name}` is read and never set"
                yield Fault("unset-ctx-attribute", "error", message, stack, notes=notes)


def _is_set_unseen(subject: Subject, name: str) -> bool:
    """In a part of the class that was not followed, or from outside, through `grad_fn`."""
    lineage = subject.resolver.lineage(subject.cls) if subject.cls else []
    classes = [base for base in lineage if isinstance(base, Scope)]
    sources = {subject.site.source, *(call.scope.source for call in subject.calls)}
    for cls in classes:
        assert isinstance(cls.node, ast.ClassDef)
        if any(_stores(cls.child(node).node, name) for node in cls.node.body):
            return True
    return any(name in source.set_beside_grad_fn for source in sources)


def _stores(tree: ast.AST, name: str) -> list[ast.Attribute]:
    nodes = list(ast.walk(tree))
    updated = {node.target for node in nodes if type(node) is ast.AugAssign}
    attributes = [node for node in nodes if type(node) is ast.Attribute and node.attr == name]
    return [node for node in attributes if type(node.ctx) is ast.Store and node not in updated]
