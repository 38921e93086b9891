"""The pairs are what they claim to be, shown in plain torch."""

import functools
import inspect

import pytest
import torch

from tests.field.kit import all_pairs, drawn_reports

PAIRS = all_pairs()


def test_the_pairs_are_those_that_were_drawn():
    assert sorted(pair.url for pair in PAIRS.values()) == sorted(drawn_reports())


def test_at_least_half_are_lax():
    assert 2 * sum(pair.lax for pair in PAIRS.values()) >= len(PAIRS)


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_faulty_twin_has_the_fault(name):
    PAIRS[name].demonstrate()


@pytest.mark.parametrize("name", PAIRS)
def test_the_sound_twin_is_right_around_the_example(name):
    pair = PAIRS[name]
    assert pair.agrees(False, pair.inputs)
    compared = 0
    for key, parameter in inspect.signature(pair.inputs).parameters.items():
        for value in neighbours(parameter.default):
            try:
                is_right = pair.agrees(False, functools.partial(pair.inputs, **{key: value}))
            except ValueError:  # The builder or the operator refuses it.
                continue
            assert is_right, f"{key}={value}"
            compared += 1
    assert compared


def neighbours(default):
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int):
        return [1, default + 1, 2 * default]
    if isinstance(default, torch.dtype):
        return [torch.float16, torch.bfloat16, torch.float32]
    return []
