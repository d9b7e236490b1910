import torch

from psgpu.models import Batch


def random_batch():
    return Batch((torch.randn(6, 2, 3), torch.randn(6, 0, 4)), torch.randn(6, 5), torch.rand(6), torch.rand(6))


def test_the_parts_of_a_split_are_consecutive_rows_of_every_field():
    batch = random_batch()
    first, second, third = batch.split(3)
    for part, rows in ((first, slice(0, 2)), (second, slice(2, 4)), (third, slice(4, 6))):
        torch.testing.assert_close(part.embeddings, tuple(table[rows] for table in batch.embeddings))
        torch.testing.assert_close(part[1:], tuple(column[rows] for column in batch[1:]))


def test_unpacking_gives_back_all_but_the_embeddings():
    batch = random_batch()
    share = torch.rand(6)
    unpacked, unpacked_share = Batch.unpack(batch.pack(share))
    torch.testing.assert_close(tuple(unpacked.with_embeddings(batch.embeddings)), tuple(batch))
    torch.testing.assert_close(unpacked_share, share)
