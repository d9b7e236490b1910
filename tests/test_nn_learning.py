"""Whether a loop on psgpu.nn learns: the documented settings, the scale of a step, and the warning if it does not."""

import ast
import re
import subprocess
import sys
import textwrap

import pyarrow.parquet
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import psgpu
from tests.beside_torch import IDS, OPTIMIZERS, BesideTorch, client_of, vectors
from tests.running import ROOT

BATCH_SIZE = 256
WARNING = "barely learning"


def documented_settings(page):
    """The arguments of the page's first `psgpu.serve` with a width."""
    call = re.search(r"psgpu\.serve\(width=[^)]*\)", (ROOT / page).read_text())[0]
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in ast.parse(call, mode="eval").body.keywords}


def one_epoch(client, ids, labels, reduction="mean", scale=1):
    """Train an embedding under a linear layer, and return the AUC on the same samples afterwards."""
    torch.manual_seed(0)
    bag = psgpu.nn.EmbeddingBag(client, mode="sum")
    model = nn.Sequential(bag, nn.Linear(bag.embedding_dim, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(model.parameters())
    for own_ids, own_labels in zip(ids.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(own_ids), own_labels, reduction=reduction).backward()
        optimizer.step()
        bag.step(scale=scale)
    with torch.no_grad():
        return roc_auc_score(labels, model(ids))


@pytest.fixture(scope="module")
def clicks():
    """Ids [samples, 1] and labels. A few of the 1,500 ids are frequent, and each has a click rate of its own."""
    generator = torch.Generator().manual_seed(0)
    items = (1500 * torch.rand(40_000, generator=generator) ** 3).long()
    rates = (0.8 * torch.randn(1500, generator=generator)).sigmoid()
    return items[:, None] * 2**50, torch.bernoulli(rates[items], generator=generator)


def as_served(rule="adagrad", rate=None):
    return client_of(vectors(rule, rate, width=16, initial_range=0.01))


def test_the_readmes_settings_learn_from_a_mean_loss(clicks, caplog):
    assert documented_settings("README.md") == documented_settings("docs/service.md")
    with psgpu.serve(**documented_settings("README.md")) as address, psgpu.Client(address) as client:
        assert one_epoch(client, *clicks) >= 0.70
    assert WARNING not in caplog.text


def test_the_readmes_settings_learn_movielens_films_in_one_epoch(shared, tmp_path):
    subprocess.run([sys.executable, shared / "tools/movielens.py", tmp_path], check=True, timeout=300)
    ratings = pyarrow.parquet.read_table(tmp_path / "train.parquet", columns=["item_id", "click"]).to_pydict()
    ids = torch.tensor(ratings["item_id"])[:, None]
    with psgpu.serve(**documented_settings("README.md")) as address, psgpu.Client(address) as client:
        assert one_epoch(client, ids, torch.tensor(ratings["click"]).float()) >= 0.70


@pytest.mark.parametrize("rule", ["adagrad", "naive", "std_adagrad", "ftrl"])
def test_a_mean_loss_under_a_rule_for_sums_gets_one_warning(clicks, caplog, rule):
    with as_served(rule, rate=0.05 if "adagrad" in rule else 0.005) as client:
        assert one_epoch(client, *clicks) < 0.65
    (message,) = [record.getMessage() for record in caplog.records]
    assert WARNING in message and f"the rule {rule}" in message
    assert "torch_adagrad" in message and "step(scale=batch_size)" in message


@pytest.mark.parametrize(
    ("rule", "settings"),
    [("adagrad", {"scale": BATCH_SIZE}), ("adagrad", {"reduction": "sum"}), ("torch_sparse_adam", {})],
    ids=str,
)
def test_each_cure_learns_and_gets_no_warning(clicks, caplog, rule, settings):
    with as_served(rule, rate=0.01 if "adam" in rule else None) as client:
        assert one_epoch(client, *clicks, **settings) >= 0.68  # the true click rates give 0.69
    assert not caplog.records


def tiny_steps(module):
    for _ in range(40):
        (1e-7 * module(IDS).sum()).backward()
        module.step()


def test_small_steps_after_healthy_ones_get_no_warning_even_in_a_new_module(caplog):
    with as_served() as client:
        module = psgpu.nn.Embedding(client)
        module(IDS).sum().backward()
        module.step()
        tiny_steps(module)
        tiny_steps(psgpu.nn.Embedding(client))
    assert not caplog.records


@pytest.mark.parametrize(("rule", "rate"), [("adagrad", 0), ("torch_adagrad", None), ("torch_sparse_adam", None)])
def test_a_frozen_table_and_torchs_rules_get_no_warning(caplog, rule, rate):
    with as_served(rule, rate) as client:
        tiny_steps(psgpu.nn.Embedding(client))
    assert not caplog.records


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_scale_gives_the_bits_of_a_loss_that_is_as_much_larger(kind):
    def weights(loss_factor, scale):
        with as_served() as client:
            module = getattr(psgpu.nn, kind)(client)
            for _ in range(3):
                (loss_factor * module(IDS.view(-1, 2) // 2**58).sin().mean()).backward()
                module.step(scale=scale)
            return client.pull(IDS // 2**58, counts=True)

    assert (weights(1, scale=64) == weights(64, scale=1)).all()
    assert (weights(1, scale=torch.tensor(64)) != weights(1, scale=1)).any()


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), -1, None, "large", torch.ones(2)], ids=str)
def test_a_wrong_scale_is_refused_and_the_gradients_are_kept(scale):
    with client_of(vectors("naive", rate=1, initial_range=0)) as client:
        module = psgpu.nn.Embedding(client)
        module(IDS).sum().backward()
        with pytest.raises(psgpu.InputError, match="must be a finite number of at least 0, or a torch.amp.GradScaler"):
            module.step(scale=scale)
        module.step(scale=3)
        assert (client.pull(IDS) == -3).all()


@pytest.mark.parametrize("scale", [1e38, torch.amp.GradScaler("cpu", enabled=False)], ids=["number", "disabled scaler"])
def test_without_a_working_scaler_an_overflow_is_an_error(scale):
    with client_of(vectors("naive")) as client:
        module = psgpu.nn.Embedding(client)
        (module(IDS).sum() * (100 if isinstance(scale, float) else torch.inf)).backward()
        with pytest.raises(psgpu.InputError, match="NaN or Inf"):
            module.step(scale=scale)
        assert not client.pull(IDS, found=True)[1].any()


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_a_grad_scaler_treats_the_table_as_one_of_torchs_optimizers(rule):
    """The gradients pass through float16. The scale starts too large for that, and grows back into it."""
    our_scaler, their_scaler = (torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    skipped = 0
    with client_of(vectors(rule)) as client:
        both = BesideTorch(client, rule)
        for _ in range(60):
            rows = torch.randint(len(IDS), (24,), generator=generator)
            slopes = torch.randn(24, 4, generator=generator)
            before = client.pull(IDS, counts=True)
            scale = our_scaler.get_scale()

            our_scaler.scale((both.ours(IDS[rows]).half().float() * slopes).sum()).backward()
            both.ours.step(scale=our_scaler)
            our_scaler.update()

            both.optimizer.zero_grad()
            their_scaler.scale((both.theirs(rows).half().float() * slopes).sum()).backward()
            their_scaler.step(both.optimizer)
            their_scaler.update()

            assert our_scaler.get_scale() == their_scaler.get_scale()
            overflowed = our_scaler.get_scale() < scale
            assert (client.pull(IDS, counts=True) == before).all() == overflowed
            skipped += overflowed
        both.assert_same()
    assert 10 < skipped < 30


def test_the_docs_recipe_for_mixed_precision_unscales_the_gradients():
    section = (ROOT / "docs/service.md").read_text().split("### Mixed precision")[1]
    block = section.split("```python\n")[1].split("```")[0]
    recipe = textwrap.dedent(block[block.index("    scaler = ") :])
    generator = torch.Generator().manual_seed(0)
    ids = IDS[torch.randint(len(IDS), (20, 32, 3), generator=generator)]
    labels = torch.randint(2, (20, 32), generator=generator).float()

    def weights(code):
        torch.manual_seed(0)
        with client_of(vectors("naive", rate=1)) as client:
            bag = psgpu.nn.EmbeddingBag(client, mode="sum")
            model = nn.Sequential(bag, nn.Linear(4, 1), nn.Flatten(0))
            names = {"torch": torch, "F": nn.functional, "bag": bag, "model": model, "device": "cpu"}
            names |= {"optimizer": torch.optim.SGD(model.parameters()), "batches": zip(ids, labels, strict=True)}
            initial = client.pull(IDS)
            exec(code, names)
            return client.pull(IDS) - initial

    in_float32 = weights(
        recipe.replace("Scaler(device)", "Scaler(device, enabled=False)").replace("float16", "float16, False")
    )
    assert abs(weights(recipe) - in_float32).max() < 0.01 * abs(in_float32).max()


def test_the_docs_loops_and_their_save_run_as_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/service.md").read_text().split("## Servers and clients")[0]
    plain, mixed, saving = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    torch.manual_seed(0)
    names = {}
    for block in (plain, mixed):
        exec(block, names)
        assert names.pop("loss") < 0.5
    exec(saving, names)
    other_rule = psgpu.serve(width=16, rule="adam", load=names["path"])
    with pytest.raises(psgpu.InputError, match=r"not adam as in this server$"), other_rule:
        pass
