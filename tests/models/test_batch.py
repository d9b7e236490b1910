import torch

from psgpu.models import Batch
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target

NAN = float("nan")
SCHEMA = Schema(
    features=(Feature(name="item", table=0, key_mode="raw"), Feature(name="seen", table=0, key_mode="raw", length=4)),
    dense_features=(DenseFeature(name="x", width=1),),
    targets=(Target(name="clicks"), Target(name="price", loss="squared")),
    tables=(TableSchema(0, ("item",), 3, embed_w=0), TableSchema(1, (), 4, embed_w=0)),
    click_counts=True,
)


def example_batch():
    """Its last sample is padding."""
    others = [[0.5, 1, 7, 2], [1, NAN, -3, 0], [2, 0, NAN, 4], [3, 0, 1, 1], [4, 5, 0, 3], [0, 0, 0, 0]]
    batch = Batch.of_values(
        SCHEMA,
        click=torch.zeros(6),
        show=torch.tensor([4.0, 1, 2, 0, 5, 0]),
        weight=torch.rand(6),
        others=torch.tensor(others),
        real=torch.arange(6) < 5,
    )
    return batch.with_lookups([torch.randn(6, 1, 3), torch.randn(6, 0, 4), torch.randn(6, 4, 3)])


def test_counts_become_rates_and_what_is_missing_is_masked():
    batch = example_batch()
    assert batch.labels.tolist() == [[0.25, 7], [0, -3], [0, 0], [0, 0], [1, 0], [0, 0]]
    assert batch.labelled.int().tolist() == [[1, 1], [0, 1], [1, 0], [0, 0], [1, 1], [0, 0]]
    assert batch.label.tolist() == [0.25, 0, 0, 0, 1, 0]
    assert batch.dense.flatten().tolist() == [0.5, 1, 2, 3, 4, 0]
    assert batch.sequences["seen"].lengths.tolist() == [2, 0, 4, 1, 3, 0]


def tensors_of(batch):
    others = (batch.dense, batch.label, batch.weight, batch.labels, batch.labelled)
    return (*batch.embeddings, *batch.sequences["seen"], *others)


def test_the_parts_of_a_split_are_consecutive_rows_of_every_field():
    batch = example_batch()
    first, second, third = batch.split(3)
    for part, rows in ((first, slice(0, 2)), (second, slice(2, 4)), (third, slice(4, 6))):
        torch.testing.assert_close(tensors_of(part), tuple(tensor[rows] for tensor in tensors_of(batch)))


def test_unpacking_gives_back_all_but_the_embeddings():
    batch = example_batch()
    share = torch.rand(6)
    unpacked, unpacked_share = Batch.unpack(SCHEMA, batch.pack(share))
    torch.testing.assert_close(tensors_of(unpacked.with_lookups(batch.lookups())), tensors_of(batch))
    torch.testing.assert_close(unpacked_share, share)
