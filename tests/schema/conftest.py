import itertools

import pytest
import torch
from torch._subclasses import schema_check_mode

import opvet

_numbers = itertools.count()


@pytest.fixture(params=["opvet", "torch"])
def either_mode(request):
    """What holds of this class holds after the import is changed."""
    return (opvet if request.param == "opvet" else schema_check_mode).SchemaCheckMode


@pytest.fixture
def define():
    """Gives a function that registers a kernel under a signature, true or not."""
    library = torch.library.Library("opvet_schema", "FRAGMENT")

    def register(signature, kernel):
        name = f"op{next(_numbers)}"
        library.define(name + signature)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        return getattr(torch.ops.opvet_schema, name).default

    yield register
    library._destroy()
