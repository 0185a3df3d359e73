import pytest
import torch
from torch import nn

from allennlp_finetune.planning.anatomy import PlanError
from allennlp_finetune.planning.structure import find_anatomy
from tests import runs, tiny

ONE_STACK = [*tiny.CAUSAL, *tiny.MASKED, "xlnet", "bloom", "electra"]


def parts_of(anatomy):
    return {name: part.name for part in anatomy.parts for name in part.parameters}


def feeding(model, block, **inputs):
    """The oracle: the parameters that autograd finds behind any input of a block."""
    seen = []
    forward = block.forward

    def record(*args, **kwargs):
        seen.extend(v for v in [*args, *kwargs.values()] if torch.is_tensor(v) and v.requires_grad)
        return forward(*args, **kwargs)

    block.forward = record
    model(input_ids=torch.tensor([[5, 6, 7, 8]]), **inputs)
    names, weights = zip(*model.named_parameters())
    gradients = torch.autograd.grad(sum(v.sum() for v in seen), weights, allow_unused=True)
    return {name for name, gradient in zip(names, gradients) if gradient is not None}


def first_block(model, anatomy, name):
    part = next(part for part in anatomy.parts if part.name == name)
    return model.get_submodule(part.parameters[0].partition(".0.")[0] + ".0")


@pytest.mark.parametrize("family", [*ONE_STACK, "t5", "bart"])
def test_each_parameter_has_exactly_one_part(family):
    model = tiny.model(family, layers=3)
    anatomy = find_anatomy(model)
    listed = [name for part in anatomy.parts for name in part.parameters]
    assert sorted(listed) == sorted(dict(model.named_parameters()))
    assert anatomy.depth == {"albert": 1, "t5": 6, "bart": 6}.get(family, 3)


@pytest.mark.parametrize("family", [family for family in ONE_STACK if family != "albert"])
def test_embeddings_are_what_feeds_the_first_block(family):
    model = tiny.model(family)
    anatomy = find_anatomy(model)
    unused = {name for name in anatomy.sizes if name.endswith("mask_emb")}
    fed = feeding(model, first_block(model, anatomy, "layer.0"))
    assert set(anatomy.of_kind("embeddings")) - unused == fed


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_two_stacks(family):
    model = tiny.model(family)
    anatomy = find_anatomy(model)
    layers = [part.name for part in anatomy.parts if part.kind == "layer"]
    assert layers == [f"{side}.layer.{i}" for side in ("encoder", "decoder") for i in (0, 1)]
    block = first_block(model, anatomy, "encoder.layer.0")
    fed = feeding(model, block, decoder_input_ids=torch.tensor([[1, 2]]))
    assert fed <= set(anatomy.of_kind("embeddings"))
    norms = [f"{side}.final_layer_norm.weight" for side in ("encoder", "decoder")]
    assert anatomy.of_kind("final_norm") == (norms if family == "t5" else [])


@pytest.mark.parametrize(
    "family, name, part",
    [
        ("gpt2", "transformer.ln_f.bias", "final_norm"),
        ("llama", "lm_head.weight", "head"),
        ("opt", "model.decoder.project_out.weight", "final_norm"),
        ("opt", "model.decoder.project_in.weight", "embeddings"),
        ("distilbert", "vocab_transform.weight", "head"),
        ("albert", "albert.encoder.embedding_hidden_mapping_in.weight", "embeddings"),
        ("deberta-v2", "deberta.encoder.conv.conv.weight", "layer.0"),
        ("modernbert", "model.final_norm.weight", "final_norm"),
        ("bart", "model.decoder.layernorm_embedding.weight", "embeddings"),
    ],
)
def test_known_places(family, name, part):
    assert parts_of(find_anatomy(tiny.model(family)))[name] == part


def test_a_tied_output_weight_belongs_to_the_embeddings():
    anatomy = find_anatomy(tiny.model("gpt2"))
    assert anatomy.of_kind("head") == []
    assert anatomy.ties == (("head", "embeddings"),)
    assert anatomy.select("lm_head", "key") == ["transformer.wte.weight"]


def test_inside_a_classifier_with_other_numbered_modules():
    name = tiny.folder("bert")
    feedforward = {"input_dim": 16, "num_layers": 3, "hidden_dims": 4, "activations": "relu"}
    changes = {
        "model.seq2vec_encoder": {"type": "bert_pooler", "pretrained_model": name},
        "model.feedforward": feedforward,
        "model.text_field_embedder.token_embedders.tokens.last_layer_only": False,
    }
    parts = parts_of(find_anatomy(runs.build(runs.classifier_config(changes)).model))
    assert parts["_seq2vec_encoder.pooler.dense.weight"] == "pooler"
    outside = {p for n, p in parts.items() if "transformer_model" not in n and "pooler" not in n}
    assert outside == {"head"}
    assert set(parts.values()) == {"embeddings", "layer.0", "layer.1", "pooler", "head"}


def test_the_hosts_own_transformer_toolkit():
    from allennlp.modules import transformer as toolkit

    model = nn.ModuleDict(
        {
            "embeddings": toolkit.TransformerEmbeddings(20, 8),
            "stack": toolkit.TransformerStack(2, hidden_size=8, intermediate_size=8),
            "pooler": toolkit.TransformerPooler(8, 8),
            "output": nn.Linear(8, 2),
        }
    )
    names = [part.name for part in find_anatomy(model).parts]
    assert names == ["embeddings", "layer.0", "layer.1", "pooler", "head"]


def test_ranges_paths_and_slips():
    anatomy = find_anatomy(tiny.model("gpt2", layers=12))
    assert anatomy.describe(anatomy.select("layer.9-11", "key")) == "layer.9-11"
    assert anatomy.describe(anatomy.select("transformer.h.1", "key")) == "layer.1"
    with pytest.raises(PlanError, match="'key' names 'embedings'.*Did you mean 'embeddings'"):
        anatomy.select("embedings", "key")
    with pytest.raises(PlanError, match="'layer.12'.*layer.0-11"):
        anatomy.select("layer.10-12", "key")
