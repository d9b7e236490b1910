"""One table's part of a step: pooled embeddings on the way in, one update per key on the way out."""

from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.plan import Plan
from psgpu.schema import CVM_COLUMNS


class Lookup:
    """With several workers, each key has one owner. Others *ask* for its weights, and the owner *gives* them."""

    def __init__(self, kernels: Kernels, slots: int, group: Group, cvm: bool = False) -> None:
        """With `cvm`, two columns made of show and click stand in front of each embedding."""
        self._kernels = kernels
        self._slots = slots
        self._group = group
        self._cvm = cvm
        self._pooled_width = kernels.layout.width + (CVM_COLUMNS if cvm else 0)

    def forward(self, cache: Cache, plan: Plan, samples: int) -> Tensor:
        """Return the embeddings [samples, slots, width], which are valid until the next call."""
        kernels = self._kernels
        width = self._pooled_width
        weights = kernels.buffer("owned", len(plan.targets), width)
        kernels.gather(cache, plan.targets, weights)
        if exchange := plan.exchange:
            given = kernels.buffer("given", exchange.routing.bags, width)
            kernels.pool(weights, exchange.routing, given)
            weights = kernels.buffer("asked", plan.routing.distinct, width)
            self._group.exchange(weights, given, exchange.asked, exchange.given)
        pooled = kernels.buffer("pooled", samples, self._slots, width)
        kernels.pool(weights, plan.routing, pooled)
        if self._cvm:
            apply_cvm(pooled)
        return pooled

    def backward(self, cache: Cache, plan: Plan, grads: Tensor, global_samples: Tensor, bad: Tensor) -> None:
        """Update the rows. `grads` is the gradient of the global batch's mean loss; the rules take that of the sum.

        `global_samples` is a float32 scalar on the device, so that a replayed step can read another value.
        """
        kernels = self._kernels
        width = kernels.layout.width
        routing = plan.routing
        if self._cvm:
            grads = grads[..., CVM_COLUMNS:]
        grads = grads.contiguous()
        if exchange := plan.exchange:
            asked = kernels.buffer("asked", routing.distinct, width)
            kernels.merge(grads, routing, asked)
            routing = exchange.routing
            grads = kernels.buffer("given", routing.bags, width)
            self._group.exchange(grads, asked, exchange.given, exchange.asked)
        kernels.update(cache, plan.targets, plan.counts, grads, routing, global_samples, bad)


def apply_cvm(pooled: Tensor) -> None:
    """Turn show and click, the first two columns, into ln(show + 1) and ln(click + 1) - ln(show + 1)."""
    pooled[..., :CVM_COLUMNS].log1p_()
    pooled[..., 1].sub_(pooled[..., 0])
