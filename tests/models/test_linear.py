import pytest
import torch

from psgpu.models.linear import Linear
from psgpu.system.private_apis import onednn_linear


@pytest.mark.parametrize("samples", [3, 2048])
@pytest.mark.parametrize("widths", [[100], [100, 0], [70, 90, 13], [0, 200]], ids=str)
def test_values_and_gradients_are_those_of_torchs_layer(samples, widths, monkeypatch):
    monkeypatch.setattr("psgpu.models.linear._ONEDNN_LINEAR", onednn_linear())  # on any CPU
    torch.manual_seed(0)
    layer, parts = Linear(sum(widths), 64), [torch.randn(samples, width, requires_grad=True) for width in widths]
    ours, theirs = layer(*parts), torch.nn.functional.linear(torch.cat(parts, 1), layer.weight, layer.bias)
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours) / samples
    found, expected = (torch.autograd.grad(out, [*parts, *layer.parameters()], grad) for out in (ours, theirs))
    torch.testing.assert_close(found, expected)
