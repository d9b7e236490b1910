import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from psgpu.models.linear import Linear, joined_product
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


def test_onednn_never_gets_a_matrix_with_gaps_on_the_right(monkeypatch):
    has_gaps = []

    def noting(left, right, bias):
        has_gaps.append(not (right.is_contiguous() or right.T.is_contiguous()))
        return torch.nn.functional.linear(left, right, bias)

    monkeypatch.setattr("psgpu.models.linear._ONEDNN_LINEAR", noting)
    dense = torch.randn(1024, 17)[:, 4:]  # as a pipeline's first stage gets its dense values
    Linear(100 + 13, 512)(torch.randn(1024, 100, requires_grad=True), dense).sum().backward()
    assert has_gaps == [False] * 4


@pytest.mark.parametrize("how", ["eager", "bf16", "compiled"])
@pytest.mark.parametrize(("samples", "widths"), [(3, [13]), (40, [9, 0, 4]), (40, [10, 6])], ids=str)
def test_the_joined_product_and_its_gradients_are_the_plain_ones(samples, widths, how):
    torch.manual_seed(0)
    layer = Linear(sum(widths), 16)
    parts = [torch.randn(samples, width, requires_grad=True) for width in widths]
    product = joined_product
    if how == "compiled":
        product = torch.compile(joined_product, backend="aot_eager", fullgraph=True, dynamic=False)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "bf16"):
        ours = product(parts, layer.weight, layer.bias)
        theirs = torch.nn.functional.linear(torch.cat(parts, 1), layer.weight, layer.bias)
    tolerance = {"rtol": 0.01, "atol": 0.001} if how == "bf16" else {}
    torch.testing.assert_close(ours, theirs, **tolerance)
    grad = torch.randn_like(ours) / samples
    found, expected = (torch.autograd.grad(out, [*parts, *layer.parameters()], grad) for out in (ours, theirs))
    torch.testing.assert_close(found, expected, **tolerance)


class Products(TorchDispatchMode):
    """Notes the inner width of each matrix product."""

    def __init__(self):
        super().__init__()
        self.widths = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.widths.append(args[1].shape[1])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("device", "widths", "outputs", "products"),
    [
        ("cuda", [234, 13], 64, [248]),
        ("cuda", [234, 6], 64, [240]),
        ("cuda", [247], 64, [248]),
        ("cuda", [247], 247, [247]),
        ("cpu", [234, 13], 64, [234, 13]),
    ],
    ids=str,
)
def test_only_a_gpu_joins_and_pads(device, widths, outputs, products, monkeypatch):
    layer = Linear(sum(widths), outputs)
    parts = [torch.randn(32, width) for width in widths]
    expected = torch.nn.functional.linear(torch.cat(parts, 1), layer.weight, layer.bias)
    monkeypatch.setattr(torch.Tensor, "is_cuda", device == "cuda")
    with Products() as seen:
        found = layer(*parts)
    monkeypatch.undo()
    assert seen.widths == products
    torch.testing.assert_close(found, expected)
