import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from allennlp_finetune.modeling.speedups import attention, dropout
from tests import runs, tiny
from tests.modeling.test_model import gradients, padded_batch


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_has_the_right_statistics_and_gradient(probability):
    values = torch.ones(1000, 1001, requires_grad=True)
    module = dropout.CheapDropout(probability)
    result = module(values)
    dropped = (result == 0).float()
    assert float(dropped.mean()) == pytest.approx(probability, abs=0.002)
    assert float(result.detach().max()) == pytest.approx(1 / (1 - probability), rel=1e-4)
    for other in (dropped.roll(1, 1), dropped.roll(1, 0), (module(values) == 0).float()):
        assert float((dropped * other).mean()) == pytest.approx(probability**2, abs=0.003)
    assert torch.equal(torch.autograd.grad(result.sum(), values)[0], result)
    assert torch.equal(module.eval()(values), values)


def test_dropout_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return dropout.CheapDropout(0.5)(torch.ones(100))

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize("kind", ["causal", "boolean", "additive", "none"])
def test_attention_equals_the_formula_under_the_same_mask(kind, monkeypatch):
    query, key, value = (torch.randn(2, 3, 11, 4).double().requires_grad_() for _ in range(3))
    keep = (torch.rand(2, 3, 11, 11) > 0.25).to(torch.uint8)
    allowed = {
        "causal": torch.ones(11, 11).tril().bool(),
        "none": torch.ones(11, 11).bool(),
    }.get(kind, (torch.arange(11) < torch.tensor([[11], [6]]))[:, None, None])
    bias = torch.zeros(allowed.shape).double().masked_fill(~allowed, -1e30)
    rows_done = [0]

    def known_mask(shape, probability):
        rows_done.append(rows_done[-1] + shape[2])
        return keep[:, :, rows_done[-2] : rows_done[-1], : shape[3]], 4 / 3

    monkeypatch.setattr(attention, "draw_mask", known_mask)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 4)
    mask = {"boolean": allowed, "additive": bias}.get(kind)
    ours = attention.attend(query, key, value, mask, kind == "causal", 0.25, 0.5)
    weights = (query @ key.transpose(2, 3) * 0.5 + bias).softmax(-1)
    expected = (weights * keep / 0.75 @ value).transpose(1, 2)
    torch.testing.assert_close(ours, expected)
    direction = torch.randn_like(ours)
    found = [torch.autograd.grad(r, (query, key, value), direction) for r in (ours, expected)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "bert", "distilbert", "modernbert"])
def test_the_whole_fast_path_equals_the_plain_one_when_nothing_is_dropped(
    family, padded, monkeypatch
):
    drawn = []

    def keep_all(shape, probability):
        drawn.append(len(shape))
        return torch.ones(shape, dtype=torch.uint8), 1.0

    for module in (attention, dropout):
        monkeypatch.setattr(module, "draw_mask", keep_all)
    batch = padded_batch()
    batch["attention_mask"] |= not padded
    found = []
    for keys in ({"dropout": 0.1}, {"speedups": False}):
        model = tiny.language_model(family, **keys)
        model.mask_seed = 1
        loss = model(**batch)["loss"]
        found.append({"loss": loss.detach(), **gradients(model, loss)})
    assert 4 in drawn
    assert runs.largest_difference(*found) < 1e-5


@pytest.mark.parametrize("key", ["model.speedups", "trainer.speedups"])
def test_one_key_turns_all_off_and_the_run_is_the_same(key):
    common = {"trainer.grad_norm": 0.5, "trainer.optimizer.base.eps": 1e-3}
    fast, plain = (
        runs.build(runs.lm_config({**common, **off}), f"run{len(off)}")
        for off in ({}, {key: False})
    )
    for run in (fast, plain):
        run.trainer.train()
    assert runs.largest_difference(fast.model.state_dict(), plain.model.state_dict()) < 1e-5

    def kinds(model):
        return {type(module) for module in model.modules()}

    assert kinds(plain.model.transformer) == kinds(tiny.model("gpt2"))
    assert {dropout.CheapDropout, torch.nn.GELU} <= kinds(fast.model)
    assert not plain.model.speedups and not plain.trainer.optimizer.param_groups[0].get("fused")
    assert tiny.IS_CLASSIC or fast.trainer.optimizer.param_groups[0]["fused"]


def test_other_models_in_the_process_are_left_alone(monkeypatch):
    ids = torch.tensor([[5, 6, 7]])
    tiny.language_model("gpt2", dropout=0.1)(ids)
    monkeypatch.setattr(attention, "attend", pytest.fail)
    assert tiny.model("gpt2", dropout=0.1).train()(ids).logits.isfinite().all()


def prompts_with_a_shared_start(lengths, shared):
    ids = torch.randint(5, 60, (len(lengths), max(lengths)))
    ids[:, :shared] = ids[0, :shared].clone()
    places = torch.arange(max(lengths))
    real = places < torch.tensor(lengths)[:, None]
    targets = real & (places >= shared) & (torch.rand(ids.shape) < 0.5)
    return {"input_ids": ids, "attention_mask": real, "target_mask": targets}


def positions_computed(model, batch):
    sizes = []
    embedding = model.transformer.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, args, __: sizes.append(args[0].numel())):
        return model(**batch)["loss"], sizes[0]


@pytest.mark.current
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma2"])
def test_repacking_changes_no_loss_and_no_gradient(family):
    fast, plain = (tiny.language_model(family, speedups=on) for on in (True, False))
    saved = []

    @given(st.lists(st.integers(7, 30), min_size=1, max_size=6), st.integers(0, 6))
    @settings(max_examples=15)
    def check(lengths, shared):
        batch = prompts_with_a_shared_start(lengths, shared)
        (ours, fewer), (theirs, every) = (positions_computed(m, batch) for m in (fast, plain))
        saved.append(every - fewer)
        torch.testing.assert_close(ours, theirs)
        assert runs.largest_difference(gradients(fast, ours), gradients(plain, theirs)) < 1e-5

    check()
    assert sum(saved) > 100


@pytest.mark.current
def test_a_start_is_shared_only_without_dropout_and_within_the_window():
    batch = prompts_with_a_shared_start([12] * 4, 10)
    batch["target_mask"] = (torch.arange(12) == 11).expand(4, -1)
    noisy = tiny.language_model("gpt2", dropout=0.1)
    assert positions_computed(noisy, batch)[1] == 48
    assert positions_computed(noisy.eval(), batch)[1] == 24
    windowed = tiny.language_model("gemma2", config_overrides={"sliding_window": 8})
    assert positions_computed(windowed, batch)[1] == 48


def test_only_layers_past_the_last_attention_are_pruned():
    last = "distilbert.transformer.layer.1."
    names = ["attention.q_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2"]
    model = tiny.language_model("distilbert")
    assert model.traits.prunable_layers == [*(last + name for name in names), "vocab_transform"]
    assert tiny.language_model("albert").traits.prunable_layers == ["predictions.dense"]
    rows = []
    layer = model.transformer.get_submodule(last + "ffn.lin1")
    layer.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    assert [model(**padded_batch())["num_tokens"]] == rows
