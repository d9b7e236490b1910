"""Train DIN on users' item sequences with three seeds, and print the mean AUC and logloss.

    python examples/beauty.py TRAIN EVAL

The files have the columns `click`, `item_id` and `history`, a list of the user's earlier items. The settings suit
Amazon's Beauty reviews, split as docs/performance.md says, and were chosen on the validation part.
"""

import sys

from three_seeds import print_means

SETTINGS = {
    "model": "din",
    "sparse": ["item_id", "history"],
    "dense": [],  # and no user_id, as a user has too few rows to learn from
    "share": {"history": "item_id"},
    "sequence": {"history": 20},
    "embedding_dim": 16,
    "hidden": [64, 32],
    "batch_size": 1024,
    "epochs": 6,
    "sparse_lr": 0.2,
    "sparse_l2": 0.06,
    "dense_lr": 0.002,
    "dense_lr_decay": 0.9985,
}

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print_means(train=sys.argv[1], eval=sys.argv[2], **SETTINGS)
