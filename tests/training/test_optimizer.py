import pytest
import torch
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.training.optimizers import Optimizer

from tests import forking, runs, tiny

ADAMW = {"type": "adamw", "lr": 1e-2, "weight_decay": 0.1}


def optimizer_for(model, **keys):
    params = Params(runs.changed({"type": "transformer", "base": ADAMW}, keys))
    return Optimizer.from_params(params, model_parameters=[*model.named_parameters()], model=model)


def options_by_name(model, optimizer):
    names = {weight: name for name, weight in model.named_parameters()}
    pairs = [(names[w], group) for group in optimizer.param_groups for w in group["params"]]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def trained_with(optimizer, folder):
    runs.train(runs.classifier_config({"trainer.optimizer": optimizer}), folder)
    return runs.last_weights(folder)


@pytest.mark.parametrize("base", ["adam", "huggingface_adamw", "sgd"])
def test_base_alone_trains_exactly_as_the_base(base):
    base = {"type": base, "lr": 1e-2}
    wrapped = trained_with({"type": "transformer", "base": base}, "wrapped")
    assert runs.largest_difference(wrapped, trained_with(base, "bare")) == 0


def test_zero_rates_equal_fixing_every_layer():
    frozen = {"type": "transformer", "base": ADAMW, "embeddings_lr": 0.0, "pooler_lr": 0.0}
    by_rate = trained_with({**frozen, "encoder_lr": 0.0}, "rate")
    assert runs.largest_difference(by_rate, trained_with({**frozen, "layer_fix": 2}, "fix")) == 0
    pretrained = tiny.model("bert").bert.state_dict()
    prefix = "_text_field_embedder.token_embedder_tokens.transformer_model."
    for name, value in pretrained.items():
        trained = by_rate[prefix + name]
        assert torch.equal(trained, value[: len(trained)])  # the embedder trims unused rows


def test_the_shape_that_existing_projects_use(caplog):
    model = tiny.model("distilbert")
    keys = {"embeddings_lr": 0.0, "encoder_lr": 1e-5, "pooler_lr": 1e-5, "layer_fix": 0}
    groups = options_by_name(model, optimizer_for(model, base={"type": "adam", "lr": 1e-3}, **keys))
    assert {(".layer." in name, group["lr"]) for name, group in groups.items()} == {
        (True, 1e-5),
        (False, 1e-3),
    }
    assert not any("embeddings" in name for name in groups)
    assert "'pooler_lr' is 1e-05, but this model has no pooler" in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "roberta", "llama", "cohere", "xlnet"])
def test_no_decay_exempts_each_norm_and_bias_and_they_still_train(family):
    model = tiny.model(family)
    optimizer = optimizer_for(model, no_decay=True)
    groups = options_by_name(model, optimizer)
    assert groups.keys() == dict(model.named_parameters()).keys()
    for name, group in groups.items():
        is_exempt = any(word in name.lower() for word in ("norm", ".ln_", "bias"))
        assert group["weight_decay"] == (0 if is_exempt else 0.1), name
    before = runs.copy_weights(model)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert runs.moved(before, runs.copy_weights(model)) == set(groups)


@pytest.mark.parametrize("key", ["parameter_groups", "base.parameter_groups"])
def test_regex_groups_combine_with_rates(key):
    model = tiny.model("bert")
    regexes = [[["bias$"], {"weight_decay": 0.0}], [[r"layer\.1\..*query"], {"lr": 0.5}]]
    groups = options_by_name(model, optimizer_for(model, encoder_lr=1e-5, **{key: regexes}))

    def settings(name):
        return groups[name]["lr"], groups[name]["weight_decay"]

    assert settings("bert.encoder.layer.0.output.dense.bias") == (1e-5, 0)
    assert settings("bert.encoder.layer.0.output.dense.weight") == (1e-5, 0.1)
    assert settings("bert.encoder.layer.1.attention.self.query.bias") == (0.5, 0)
    assert settings("cls.predictions.transform.dense.bias") == (1e-2, 0)


@pytest.mark.parametrize("family", ["bert", "gpt2", "distilbert", "llama"])
def test_layer_fix_1_leaves_blocks_10_and_11_alone(family):
    model = tiny.model(family, layers=12)
    groups = options_by_name(model, optimizer_for(model, layer_fix=1))
    for name, weight in model.named_parameters():
        assert weight.requires_grad == (name in groups) == (".0." not in name)


def test_layer_decay_runs_from_the_top_block_into_the_embeddings():
    model = tiny.model("gpt2", layers=3)
    groups = options_by_name(model, optimizer_for(model, encoder_lr=0.8, layer_decay=0.5))
    names = ["ln_f", "h.2.ln_1", "h.1.ln_1", "h.0.ln_1", "wpe"]
    assert [groups[f"transformer.{n}.weight"]["lr"] for n in names] == [0.8, 0.8, 0.4, 0.2, 0.1]
    groups = options_by_name(model, optimizer_for(model, embeddings_lr=0.7, layer_decay=0.5))
    assert groups["transformer.wpe.weight"]["lr"] == 0.7


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"layer_fix": -1}, "'layer_fix' is -1.*2 blocks.*from 0 to 2"),
        ({"layer_fix": 3}, "'layer_fix' is 3.*2 blocks.*from 0 to 2"),
        ({"layer_fix": "all"}, "'layer_fix' is 'all'.*whole number"),
        ({"layer_fix": None}, "'layer_fix' is None.*left out"),
        ({"encoder_lr": -1e-5}, "'encoder_lr' is -1e-05.*above 0"),
        ({"layer_decay": 1.5}, "'layer_decay' is 1.5.*at most 1"),
        ({"embedding_lr": 0.1}, "'embedding_lr' .set to 0.1.*Did you mean 'embeddings_lr'"),
        ({"base.weight_dekay": 0}, "'base.weight_dekay'.*Did you mean 'weight_decay'"),
        ({"base.type": "adamww"}, "'base.type' is 'adamww'.*Did you mean 'adamw'"),
        ({"parameter_groups": [["bias", {"lr": 1}]]}, "a list of regexes"),
        ({"parameter_groups": [[["bias"], {"weight_dekay": 0}]]}, "Did you mean 'weight_decay'"),
        ({"parameter_groups": [[["LayerNorm"], {"lr": 1}]]}, "'LayerNorm', which matches no"),
        ({"parameter_groups": [[["("], {"lr": 1}]]}, "no valid regex"),
        ({"embeddings_lr": 0.0, "encoder_lr": 0.0}, "freeze every weight.*tied to the embeddings"),
        ({"base": {"type": "huggingface_adafactor"}, "encoder_lr": 0.1}, "relative_step: false"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(keys, message):
    with pytest.raises(ConfigurationError, match=message):
        optimizer_for(tiny.model("gpt2"), **keys)


def test_rates_for_a_model_with_no_transformer_are_refused():
    with pytest.raises(ConfigurationError, match="'encoder_lr'.*parts are 0, 1.*parameter_groups"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        optimizer_for(model, encoder_lr=0.1)


def test_backward_stops_at_the_lowest_trained_block():
    model = tiny.language_model("gpt2", gradient_checkpointing=True)
    optimizer_for(model, embeddings_lr=0.0, layer_fix=1)
    outputs = []
    model.transformer.transformer.h[0].register_forward_hook(lambda *a: outputs.append(a[2][0]))
    assert model(torch.tensor([[5, 6, 7]]))["loss"].requires_grad
    assert not outputs[0].requires_grad


def test_inside_multi_with_the_cosine():
    inner = {"type": "transformer", "base": ADAMW, "layer_fix": 1}
    optimizer = {
        "type": "multi",
        "optimizers": {"default": inner, "head": {"type": "sgd", "lr": 0.1}},
        "parameter_groups": [[["_classification"], {"optimizer_name": "head"}]],
    }
    scheduler = {"type": "cosine_annealing"}
    changes = {"trainer.optimizer": optimizer, "trainer.learning_rate_scheduler": scheduler}
    trainer = runs.build(runs.classifier_config(changes)).trainer
    watch = runs.Watch(trainer)
    trainer.train()
    assert not any("layer.0" in name for name in watch.epochs[0])
    assert any("layer.1" in name for name in watch.epochs[0])
    assert trainer.optimizer.optimizers["head"].param_groups[0]["lr"] < 0.01


def test_a_name_that_another_package_took_first_stays_theirs():
    program = """
from allennlp.training.optimizers import Optimizer
@Optimizer.register("transformer")
class Theirs(Optimizer): pass
import allennlp_finetune
assert Optimizer.by_name("transformer") is Theirs
assert Optimizer.by_name("allennlp_finetune.transformer").__name__ == "build"
"""
    result = forking.python("-c", program)
    assert result.returncode == 0, result.stderr
    assert "__main__.Theirs is the one in use" in result.stderr
