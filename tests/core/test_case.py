"""Keys and cases are plain data, and variations compose."""

import dataclasses
import pickle

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opvet
from opvet._core.case import Case, Change
from opvet._core.key import Key
from opvet._hooks import tree
from opvet._vary import kinds
from tests.support.planted import randn
from tests.support.trials import by_name, trial_of, variations_of

NESTED = st.recursive(
    st.integers() | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def layer(x, weight, causal=False, scale=0.5):
    return x * weight * scale, x.cos()


def variation(trial, kind, description):
    found = variations_of(trial, kind)
    return next(one for one in found if one.step.description.startswith(description))


@settings(max_examples=60)
@given(NESTED)
def test_any_nesting_is_rebuilt_with_a_key_for_each_leaf(value):
    case = pickle.loads(pickle.dumps(Case.of(["x"], [value], {})))
    assert case.arguments() == ([value], {})
    assert len(case.leaves) == len(tree.flatten(value)[0])


def test_an_argument_is_no_result_whatever_it_is_called():
    argument, result = Key.argument("result"), Key("result", ("result",))
    assert str(argument) == str(result) and argument != result
    assert argument.written.cotangent != result.cotangent
    assert argument.gradient.quoted == "the gradient of `result`"


def test_every_variation_gives_a_case_that_pickles():
    with trial_of(layer, randn(3, 4), randn(3, 4, seed=1)) as trial:
        found = [v for kind in kinds.KINDS for v in variations_of(trial, kind)]
        found = [one for one in found if Change.FAR not in one.step.change]
        assert {one.step.kind for one in found} == set(kinds.KINDS) - {"ranks"}
        for case in (one(trial.case) for one in found):
            copy = pickle.loads(pickle.dumps(case))
            assert (copy.steps, copy.used, list(copy.tensors)) == (
                case.steps,
                case.used,
                list(case.tensors),
            )
            for ours, theirs in zip(copy.tensors.values(), case.tensors.values(), strict=True):
                assert (ours.stride(), ours.requires_grad) == (
                    theirs.stride(),
                    theirs.requires_grad,
                )
                assert torch.equal(ours, theirs)


def test_views_of_one_storage_still_overlap_when_unpickled():
    base = torch.zeros(4)
    a, b = pickle.loads(pickle.dumps(Case.of(["a", "b"], [base[:3], base[1:]], {}))).arguments()[0]
    a.fill_(1)
    assert b.tolist() == [1, 1, 0]


def test_variations_compose():
    wanted = {
        "flags": "causal is True",
        "sizes": "x is [5, 4]",
        "dtypes": "x and weight are bfloat16",
        "layouts": "x is transposed",
        "grads": "weight is frozen",
    }
    with trial_of(layer, randn(3, 4), randn(3, 4, seed=1)) as trial:
        case = trial.case
        for kind, description in wanted.items():
            case = variation(trial, kind, description)(case)
    x, weight, causal = by_name(case).values()
    assert [step.kind for step in case.steps] == list(wanted)
    assert (causal, x.shape, x.dtype, x.stride()) == (True, (5, 4), torch.bfloat16, (1, 5))
    assert x.requires_grad and not weight.requires_grad


def test_a_dataclass_that_is_its_own_copy_is_left_whole():
    @dataclasses.dataclass(frozen=True)
    class Mode:
        factor: int

        def __copy__(self):
            return self

    mode = Mode(2)
    report = opvet.check(lambda x, mode: x * mode.factor, (randn(3), mode), vary=False)
    assert report.ok and mode == Mode(2)
