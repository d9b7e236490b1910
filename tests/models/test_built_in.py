"""The built-in models on sequences and several targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from psgpu.errors import InputError
from psgpu.models import Batch
from psgpu.models.attention import Attention
from psgpu.models.batch import SequenceBatch
from psgpu.models.esmm import JointLogits
from psgpu.models.loader import BUILT_IN
from psgpu.models.model_schema import ModelSchema, SequenceSchema
from psgpu.schema import TableSchema, Target
from psgpu.worker.dense.stages import as_tuple
from tests.models.plain_models import plain_logits

TABLES = (
    TableSchema(0, ("user", "item"), 5, embed_w=0),
    TableSchema(3, ("shop",), 4, embed_w=0),
    TableSchema(4, (), 3, embed_w=0),
)
SEEN = SequenceSchema("seen", table=0, length=4, width=5, query=1)
SHOPS = SequenceSchema("shops", table=1, length=3, width=4, query=0)
WORDS = SequenceSchema("words", table=2, length=2, width=3, query=None)
LENGTHS = {"seen": [4, 0, 1, 2, 0, 0], "shops": [1, 3, 0, 2, 0, 0], "words": [0, 2, 1, 1, 0, 0]}
ARGUMENTS = {"din": {"attention": "6,4"}, "bst": {"blocks": 2}, "ple": {"experts": 2, "shared": 3}}
CASES = [(name, count) for name in BUILT_IN for count in (1, 2) if (name, count) not in {("lr", 2), ("esmm", 1)}]
DEEP = [name for name in BUILT_IN if name != "lr"]
WITH_ATTENTION = ["din", "bst", "mmoe", "ple", "esmm"]


def schema_of(targets=2, sequences=(SEEN, SHOPS)):
    return ModelSchema(
        label="click",
        show=None,
        dense=("x",),
        dense_widths=(2,),
        sparse=("user", "item", "shop", *(own.name for own in sequences)),
        tables=TABLES,
        sequences=sequences,
        targets=tuple(Target(name=name) for name in ("click", "buy", "like")[:targets]),
    )


def model_of(name, targets=2, **arguments):
    torch.manual_seed(0)
    sequences = (SEEN, SHOPS) if name in ("din", "bst") else (SEEN, SHOPS, WORDS)
    hidden = {} if name == "lr" else {"hidden": [12, 8]}
    return BUILT_IN[name](schema_of(targets, sequences), **hidden | ARGUMENTS.get(name, {}) | arguments)


def batch_of(schema):
    """Its last sample is padding."""
    sequences = {}
    for own in schema.sequences:
        lengths = torch.tensor(LENGTHS[own.name])
        present = torch.arange(own.length) < lengths[:, None]
        sequences[own.name] = SequenceBatch(torch.randn(6, own.length, own.width) * present[:, :, None], lengths)
    batch = Batch(
        embeddings=tuple(torch.randn(6, len(table.slots), table.width) for table in schema.tables),
        dense=torch.randn(6, schema.dense_dim),
        label=torch.zeros(6),
        weight=torch.tensor([1.0, 1, 1, 1, 1, 0]),
        sequences=sequences,
    )
    return batch.with_lookups(lookup.requires_grad_() for lookup in batch.lookups())


def gradients(logits, model, batch):
    """Those of the places past a sequence's end are set to 0, as no row gets them. A NaN there would stay."""
    factors = torch.linspace(-1, 2, logits.numel()).view(logits.shape)
    lookups = batch.lookups()
    grads = torch.autograd.grad((logits * factors).sum(), [*lookups, *model.parameters()], materialize_grads=True)
    return [grad * (lookup != 0) for grad, lookup in zip(grads, lookups, strict=False)] + list(grads[len(lookups) :])


@pytest.mark.parametrize(("name", "targets"), [*CASES, ("mmoe", 3), ("ple", 3), ("wide_deep", 3)])
def test_logits_and_gradients_are_those_of_each_sample_alone(name, targets):
    model = model_of(name, targets)
    batch = batch_of(model.schema)
    logits = model(batch)
    expected = torch.stack([plain_logits(name, model, batch, row) for row in range(6)]).squeeze(1)
    assert logits.shape == ((6,) if targets == 1 else (6, targets))
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(gradients(logits, model, batch), gradients(expected, model, batch))


@pytest.mark.parametrize("name", ["mmoe", "ple", "esmm"])
def test_the_models_with_towers_need_no_sequence(name):
    model = BUILT_IN[name](schema_of(sequences=()), hidden=[4])
    batch = batch_of(model.schema)
    torch.testing.assert_close(model(batch)[2], plain_logits(name, model, batch, 2))


@pytest.mark.parametrize("name", DEEP)
def test_padding_changes_no_other_sample_under_batch_norm(name):
    model = model_of(name, batch_norm=True, dense_norm=True)
    batch = batch_of(model.schema)
    other = batch._replace(dense=torch.cat([batch.dense[:5], torch.full((1, 2), 9.0)]))
    torch.testing.assert_close(model(other)[:5], model(batch)[:5])


@pytest.mark.parametrize("name", DEEP)
def test_dense_norm_standardises_the_dense_values_of_the_samples(name):
    model = model_of(name, dense_norm=True)
    batch = batch_of(model.schema)
    real = batch.dense[:5]
    standard = batch._replace(dense=(batch.dense - real.mean(0)) / (real.var(0, correction=0) + 1e-5).sqrt())
    torch.testing.assert_close(model(batch), model_of(name)(standard))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", DEEP)
def test_stages_give_the_logits_and_use_all_that_they_are_passed(name, count):
    model = model_of(name)
    batch = batch_of(model.schema)
    first, *later = model.stages(count)
    assert len(later) == count - 1
    outputs = as_tuple(first(batch))
    for stage in later:
        assert all(output.requires_grad for output in outputs)
        inputs = [output.detach().requires_grad_() for output in outputs]
        outputs = as_tuple(stage(batch.without_lookups(), *inputs))
        assert not any(output is given for output in outputs for given in inputs)
        torch.autograd.grad(sum(output.sum() for output in outputs), [*inputs, *stage.parameters()])  # raises if unused
    torch.testing.assert_close(outputs, (model(batch),))
    with pytest.raises(InputError, match="--pipeline-stages 9"):
        model.stages(9)


@pytest.mark.parametrize("name", DEEP)
def test_bf16_is_near_fp32_and_finite(name):
    model = model_of(name)
    batch = batch_of(model.schema)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch).float()
    torch.testing.assert_close(logits, model(batch), atol=0.05, rtol=0.02)
    assert all(grad.isfinite().all() for grad in gradients(logits, model, batch))


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_a_step_reads_no_value_on_the_host(name):
    """Tensors on the meta device have shapes and no values."""
    model = model_of(name, batch_norm=True, dense_norm=True, dropout=0.1).to("meta")
    batch = torch.utils._pytree.tree_map(lambda tensor: tensor.detach().to("meta"), batch_of(model.schema))
    model(batch).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_the_forward_compiles_into_one_graph(name):
    torch.compiler.reset()
    model = model_of(name)
    batch = batch_of(model.schema)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


def test_the_logit_of_click_and_conversion_is_exact_where_probabilities_round():
    level = JointLogits(2, 1)
    for head in level.heads:
        head.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    click = torch.tensor([[200.0], [-200], [200], [-200]], requires_grad=True)
    conversion = torch.tensor([[200.0], [-200], [3], [200]])
    (logits,) = level(torch.ones(4), click, conversion)
    assert logits[:, 1].tolist() == pytest.approx([200 - 0.693147, -400, 3, -200])
    assert torch.autograd.grad(logits[:, 1].sum(), click)[0].flatten().tolist() == pytest.approx([0.5, 1, 0, 1], 1e-4)


@pytest.mark.parametrize(
    ("name", "schema", "message"),
    [
        ("din", schema_of(sequences=()), "--model din needs a sequence"),
        ("bst", schema_of(sequences=()), "--model bst needs a sequence"),
        ("din", schema_of(sequences=(SEEN, WORDS)), '--model din: .* "words".* --share words='),
        ("bst", schema_of(sequences=(WORDS,)), '--model bst: .* "words"'),
        ("lr", schema_of(targets=2), r"--model lr .* \(click, buy\)"),
        ("esmm", schema_of(targets=1), r'two binary labels, and the job has "click" \(binary\)\.'),
        ("esmm", schema_of(targets=3), "two binary labels"),
        ("esmm", replace(schema_of(), targets=(Target(name="a"), Target(name="b", loss="squared"))), r'"b" \(squared'),
    ],
)
def test_a_job_that_a_model_cannot_serve_is_refused_by_name(name, schema, message):
    with pytest.raises(InputError, match=message):
        BUILT_IN[name](schema)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("dnn", "hidden", [8, -1]),
        ("dnn", "dropout", "much"),
        ("dnn", "batch_norm", "no"),
        ("dnn", "dense_norm", 2),
        ("dcn_v2", "crosses", -1),
        ("dlrm", "bottom", 1.5),
        ("din", "attention", []),
        ("din", "attention", "8,x"),
        ("bst", "heads", 0),
        ("bst", "blocks", True),
        ("mmoe", "experts", "four"),
        ("mmoe", "hidden", []),
        ("mmoe", "tower", {"a": 1}),
        ("ple", "shared", 0),
        ("ple", "dropout", 1.5),
        ("esmm", "hidden", -3),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, argument, value):
    with pytest.raises(InputError, match=f"--model-arg {argument}: found .*; give"):
        model_of(name, **{argument: value})


@pytest.mark.parametrize(
    "arguments",
    [
        {"hidden": range(12, 4, -4)},
        {"hidden": np.array([12, 8])},
        {"hidden": [np.int64(12), np.int32(8)]},
        {"crosses": np.int64(2)},
        {"dropout": np.float32(0), "batch_norm": np.False_},
        {"dropout": None, "batch_norm": None},
    ],
)
def test_a_program_may_give_arguments_in_other_types(arguments):
    plain = model_of("dcn_v2")
    batch = batch_of(plain.schema)
    assert torch.equal(model_of("dcn_v2", **arguments)(batch), plain(batch))


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("name", "arguments"), [("dlrm", {"bottom": 0}), ("wide_deep", {"hidden": [0]}), ("dnn", {"dropout": 1})]
)
def test_layers_that_pass_nothing_on_are_allowed_as_in_the_first_release(name, arguments):
    model = model_of(name, **arguments)
    assert model(batch_of(model.schema)).isfinite().all()


@pytest.mark.parametrize("lengths", [[0, 0, 0], [1, 0, 4], [4, 3, 4]])
def test_attention_is_the_same_with_and_without_the_empty_places(lengths):
    """Six full samples beside them are enough to keep the empty places in."""
    torch.manual_seed(0)
    attention = Attention(5, [6, 4])
    lengths = torch.tensor([*lengths, *[4] * 6])
    keys = torch.randn(9, 4, 5).requires_grad_()
    query = torch.randn(9, 5).requires_grad_()
    masked = keys * (torch.arange(4) < lengths[:, None])[:, :, None]
    results = []
    for count in (3, 9):
        output = attention(SequenceBatch(masked[:count], lengths[:count]), query[:count])[:3]
        inputs = [keys, query, *attention.parameters()]
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs, retain_graph=True)])
    torch.testing.assert_close(*results)
