"""Train a variant of DIN on film ratings with three seeds, and print each label's mean AUC and logloss.

    python examples/movielens.py TRAIN EVAL

The files have the columns named below. `click` is a rating of 4 or 5, `conversion` one of 5, and `history` lists the
films that the user liked before. The settings suit MovieLens 100K, split as docs/performance.md says, and were chosen
by the mean over the validation part and the three tenths before it, each with a model trained on the earlier rows.
"""

import sys

import torch
from three_seeds import print_means

from psgpu.models import Din

SETTINGS = {
    "label": "click,conversion",  # the second tells more about each rating, and so helps the first
    "loss_weight": {"conversion": 2},
    "sparse": "item_id,genres,history",  # most later rows are of new users, so user_id does not help
    "dense": "age,release_year,user_cnt,item_cnt,user_ctr,item_ctr",
    "lists": {"genres": "|"},
    "share": {"history": "item_id"},
    "sequence": {"history": 20},
    "bucketize": "age,release_year",
    "quantiles": 8,
    "batch_size": 128,
    "sparse_lr": 0.05,
    "sparse_l2": 0.2,
    "dense_lr": 0.006,
    "dense_lr_decay": 0.9938,
}
LIKENESS_SCALE = 6  # rows start small, and one epoch is short


class DinWithLikeness(torch.nn.Module):
    """Adds the dot product of the film and the liked films to the click's logit, as SVD++ does."""

    def __init__(self, schema):
        super().__init__()
        self.din = Din(schema, hidden=[256, 128], dropout=0.3, dense_norm=True)
        (self.history,) = schema.sequences
        self.embedx = schema.tables[self.history.table].embedx  # its first column

    def forward(self, batch):
        film = batch.embeddings[self.history.table][:, self.history.query]
        liked = batch.sequences["history"]
        taste = liked.embeddings.sum(1) / liked.lengths.clamp(min=1).sqrt()[:, None]
        likeness = (film * taste)[:, self.embedx :].sum(1)
        click, conversion = self.din(batch).unbind(1)
        return torch.stack([click + LIKENESS_SCALE * likeness, conversion], 1)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print_means(train=sys.argv[1], eval=sys.argv[2], model="__main__:DinWithLikeness", **SETTINGS)
