import dataclasses
import itertools

import pytest
import torch

from opvet import SchemaInfo, is_alias_of, overlaps

aten = torch.ops.aten


def test_tensors_and_containers_get_torchs_answers():
    x, y = torch.rand(4, 4, requires_grad=True), torch.rand(4)
    sparse, meta = y.to_sparse(), y.to("meta")
    tensors = [x, x[:2], x[2:], x[:0], x.detach(), x + x, y, sparse, sparse._values()]
    tensors += [meta, meta[1:], meta.clone(), torch.empty(0), torch.empty(0)]
    for a, b in itertools.product([*tensors, [], None, 3], repeat=2):
        assert is_alias_of(a, b) is torch._C._is_alias_of(a, b)
    for a, b in itertools.product([*tensors, [], [x, y], (y, 3), {"k": x}, [[y]]], repeat=2):
        assert overlaps(a, b) is torch._C._overlaps(a, b)


def test_addresses_decide():
    x = torch.rand(4)
    assert is_alias_of(x, torch.from_numpy(x.numpy()[2:]))
    assert not is_alias_of(x, torch._lazy_clone(x))
    torch.func.vmap(lambda row: torch.testing.assert_close(is_alias_of(row, x), True) or row)(x)


def test_only_overlaps_looks_into_containers():
    x = torch.rand(4)
    box = dataclasses.make_dataclass("Box", ["item"])({"a": [None, "text", x]})
    assert overlaps(box, x[1:]) and is_alias_of(box, box)
    assert not is_alias_of(box, x) and not is_alias_of([x], [x])


def test_the_schema_alone():
    add, add_, out = map(SchemaInfo, (aten.add.Tensor, aten.add_.Tensor, aten.add.out))
    assert not (add.is_mutable() or add.may_alias("self", "other"))
    assert not add.may_alias("self", "output_0")
    assert add_.is_mutable() and add_.is_mutable("input") and add_.is_mutable("output_0")
    assert not add_.is_mutable("other") and not add_.is_mutable("alpha")
    assert add_.may_alias("output_0", "self") and not add_.may_alias("output_0", "other")
    assert out.may_alias("out", "output_0") and not out.is_mutable("self")
    assert add.may_alias("self", "self") and not add.may_alias("alpha", "alpha")


def test_lists():
    assert SchemaInfo(aten.chunk).may_alias("self", "output_0")
    x = torch.rand(3)
    info = SchemaInfo(aten._foreach_add_.List, self=[x + 1, x], other=[x[1:]])
    assert info.is_mutable("other") and info.may_alias("self", "other")
    assert not SchemaInfo(aten._foreach_add_.List, self=[], other=[]).may_alias("self", "other")


def test_values_that_alias_share_their_fate():
    x = torch.rand(3)
    for other, shared in ((x.view(3), True), (x.clone(), False), (2, False)):
        info = SchemaInfo(aten.add_.Tensor, input=x, other=other, alpha=1)
        assert info.may_alias("self", "other") is shared
        assert info.may_alias("other", "output_0") is shared
        assert info.is_mutable("other") is shared


def test_results_alias_where_their_outs_do():
    x = torch.rand(3)
    assert SchemaInfo(aten.aminmax.out, min=x, max=x).may_alias("output_0", "output_1")
    assert not SchemaInfo(aten.aminmax.out, min=x, max=-x).may_alias("output_0", "output_1")


@pytest.mark.parametrize(
    ("op", "flag"),
    [
        (aten.native_batch_norm.default, "training"),
        (aten.batch_norm.default, "training"),
        (aten.instance_norm.default, "use_input_stats"),
    ],
)
def test_running_statistics_are_written_in_training(op, flag):
    assert SchemaInfo(op).is_mutable("running_mean")
    assert SchemaInfo(op, **{flag: True}).is_mutable("running_var")
    assert not SchemaInfo(op, **{flag: True}).is_mutable("weight")
    assert not SchemaInfo(op, **{flag: False}).is_mutable()
    assert not SchemaInfo(op, running_mean=None, running_var=None).is_mutable()


def test_every_way_to_give_a_schema():
    @torch.library.custom_op("opvet_schema::fill", mutates_args=["schema"])
    def fill(schema: torch.Tensor) -> None: ...

    text = "my::fill(Tensor(a!) schema) -> ()"
    for given in (fill, torch.ops.opvet_schema.fill, text, torch._C.parse_schema(text)):
        assert SchemaInfo(given, schema=torch.ones(1)).is_mutable("schema")
    assert SchemaInfo("f(Tensor(a) x) -> (int n, Tensor(a) view)").may_alias("view", "x")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SchemaInfo(torch.add), TypeError, "operator or a schema, not builtin"),
        (lambda: SchemaInfo(aten.add), ValueError, "several schemas.*Tensor"),
        (lambda: SchemaInfo("add("), ValueError, "is not a schema"),
        (lambda: SchemaInfo(""), ValueError, "is not a schema"),
        (lambda: SchemaInfo(aten.add.Tensor, othr=1), ValueError, "Did you mean 'other'"),
        (lambda: SchemaInfo(aten.add.Tensor, output_0=1), ValueError, "unknown name"),
        (lambda: SchemaInfo(aten.add.Tensor, self=1, input=1), ValueError, "given twice"),
        (lambda: SchemaInfo(aten.add.Tensor).is_mutable(0), ValueError, "unknown name 0"),
        (lambda: SchemaInfo(aten.neg.default).may_alias("self", "output_1"), ValueError, "Known"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
