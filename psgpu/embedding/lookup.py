"""A table's part of a step: pooled embeddings on the way in, one update per key on the way out."""

from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.plan import Plan


def apply_cvm(pooled: Tensor) -> None:
    """Show and click, the first two columns, become ln(show + 1) and ln(click + 1) - ln(show + 1)."""
    pooled[..., :2].log1p_()
    pooled[..., 1].sub_(pooled[..., 0])


class Lookup:
    def __init__(self, kernels: Kernels, slots: int, group: Group, cvm: bool = False) -> None:
        self._kernels, self._slots, self._group, self._counts = kernels, slots, group, 2 * cvm

    def forward(self, cache: Cache, plan: Plan, samples: int) -> Tensor:
        """[samples, slots, width], valid until the next call."""
        kernels, width = self._kernels, self._counts + self._kernels.layout.width
        weights = kernels.buffer("owned", len(plan.targets), width)
        kernels.gather(cache, plan.targets, weights)
        if exchange := plan.exchange:
            given = kernels.buffer("given", exchange.routing.bags, width)
            kernels.pool(weights, exchange.routing, given)
            weights = kernels.buffer("asked", plan.routing.distinct, width)
            self._group.exchange(weights, given, exchange.asked, exchange.given)
        pooled = kernels.buffer("pooled", samples, self._slots, width)
        kernels.pool(weights, plan.routing, pooled)
        if self._counts:
            apply_cvm(pooled)
        return pooled

    def backward(self, cache: Cache, plan: Plan, grads: Tensor, global_samples: int, bad: Tensor) -> None:
        """`grads` is that of the mean loss over the global batch; the rules take that of the sum."""
        kernels, width, routing = self._kernels, self._kernels.layout.width, plan.routing
        grads = (grads[..., 2:] if self._counts else grads).contiguous()
        if exchange := plan.exchange:
            asked = kernels.buffer("asked", routing.distinct, width)
            kernels.merge(grads, routing, asked)
            routing, grads = exchange.routing, kernels.buffer("given", exchange.routing.bags, width)
            self._group.exchange(grads, asked, exchange.given, exchange.asked)
        kernels.update(cache, plan.targets, plan.counts, grads, routing, float(global_samples), bad)
