import re

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.data import Instance, Vocabulary
from allennlp.data.data_loaders import SimpleDataLoader
from allennlp.data.fields import TensorField
from allennlp.models import Model
from allennlp.training import GradientDescentTrainer

from allennlp_finetune import GradualUnfreeze
from allennlp_finetune.planning.structure import find_anatomy
from tests import runs, tiny


def unfreezing(changes=None, **keys):
    return {"trainer.callbacks": [{"type": "gradual_unfreeze", **keys}], **(changes or {})}


def described(config, sets):
    anatomy = find_anatomy(runs.build(config).model)
    return [anatomy.describe(names).replace("some of ", "") for names in sets]


def test_exactly_one_more_stage_moves_in_each_epoch(caplog):
    pooler = {"type": "bert_pooler", "pretrained_model": tiny.folder("bert", layers=4)}
    changes = {"trainer.num_epochs": 6, "model.seq2vec_encoder": pooler}
    config = runs.classifier_config(unfreezing(changes), layers=4)
    assert described(config, runs.watched(config).epochs) == [
        "head",
        "layer.3, pooler, head",
        "layer.2-3, pooler, head",
        "layer.1-3, pooler, head",
        "layer.0-3, pooler, head",
        "embeddings, layer.0-3, pooler, head",
    ]
    assert "Stage 0 of 5: 34 trainable weights in head" in caplog.text
    assert len(re.findall(r"Stage \d of 5", caplog.text)) == 6


def test_a_tied_head_opens_the_first_stage_at_once_and_steps_pace_it():
    config = runs.lm_config(unfreezing(steps_per_stage=3))
    assert described(config, runs.watched(config).steps) == [
        *["layer.1, final_norm"] * 3,
        *["layer.0-1, final_norm"] * 3,
        *["embeddings, layer.0-1, final_norm"] * 2,
    ]


def test_what_the_optimizer_froze_or_the_schedule_left_out_stays_frozen(caplog):
    changes = {"trainer.optimizer.layer_fix": 1, "trainer.num_epochs": 3}
    config = runs.lm_config(unfreezing(changes, schedule={"layer.1": 0, "layer.0": 1}))
    assert described(config, runs.watched(config).epochs) == ["layer.1"] * 3
    assert "stay frozen: embeddings, final_norm" in caplog.text
    assert "names 'layer.0', but the optimizer or the model has frozen it" in caplog.text


class FourModules(Model):
    def __init__(self, validation_losses=None):
        super().__init__(Vocabulary.empty())
        self.front = torch.nn.Linear(3, 3)
        self.lstm = torch.nn.LSTM(3, 3)
        self.linear = torch.nn.Linear(3, 3)
        self.classifier = torch.nn.Linear(3, 1)
        self._losses = iter(validation_losses) if validation_losses else None

    def forward(self, x):
        if self._losses and not self.training:
            return {"loss": torch.tensor(float(next(self._losses)))}
        hidden = self.lstm(self.front(x)[None])[0]
        return {"loss": (self.classifier(self.linear(hidden)) - 1).square().mean()}


def run_four_modules(epochs, validation_losses=None, patience=None, **keys):
    torch.manual_seed(0)
    model = FourModules(validation_losses)
    instances = [Instance({"x": TensorField(torch.randn(3))}) for _ in range(2)]
    loader = SimpleDataLoader(instances, 2, vocab=model.vocab)
    trainer = GradientDescentTrainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.01),
        loader,
        validation_data_loader=loader if validation_losses else None,
        patience=patience,
        num_epochs=epochs,
        callbacks=[GradualUnfreeze(".", **keys)],
        serialization_dir=".",
        cuda_device=-1,
    )
    watch = runs.Watch(trainer)
    trainer.train()
    counts = [len({name.split(".")[0] for name in names}) for names in watch.epochs]
    return runs.copy_weights(model), counts


def test_default_list_and_dict_schedules_are_the_same_run():
    default, counts = run_four_modules(5)
    assert counts == [1, 2, 3, 4, 4]
    for schedule in (["linear", "lstm", "front"], {"linear": 1, "lstm": 2, "front": 3}):
        assert not runs.moved(default, run_four_modules(5, schedule=schedule)[0])


def test_a_list_with_long_stages_equals_its_dict():
    listed, counts = run_four_modules(
        22, schedule=["linear", ["lstm", "front"]], epochs_per_stage=10
    )
    assert counts == [1] * 10 + [2] * 10 + [4] * 2
    by_epoch = run_four_modules(22, schedule={"linear": 10, "lstm": 20, "front": 20})[0]
    assert not runs.moved(listed, by_epoch)


def test_head_names_the_modules_that_start():
    assert run_four_modules(3, head=["linear", "classifier"])[1] == [2, 3, 4]


def test_a_stage_lasts_until_a_plateau():
    losses = [5, 4, 4, 3, 3, 3, 2, 9, 9, 1]
    assert run_four_modules(10, losses, on_plateau=2)[1] == [1] * 6 + [2] * 3 + [3]


def test_patience_waits_for_the_last_stage():
    assert run_four_modules(9, range(1, 10), patience=1)[1] == [1, 2, 3, 4]


def test_stages_past_the_end_get_a_warning(caplog):
    run_four_modules(2)
    assert "never train: front, lstm" in caplog.text


@pytest.mark.parametrize("pace", [{}, {"steps_per_stage": 4}])
@pytest.mark.parametrize("steps, is_short", [(4, False), (5, True), (6, True), (7, False)])
def test_a_warm_up_that_outlasts_the_run_gets_a_warning(pace, steps, is_short, caplog):
    changes = {"trainer.type": "finetune", "trainer.num_epochs": 2, "trainer.max_steps": steps}
    config = unfreezing(changes, schedule=["body"], warmup_steps=3, **pace)
    runs.build(runs.classifier_config(config))
    assert (f"only {steps - 4} of their 3 'warmup_steps'" in caplog.text) == is_short


def test_the_log_gives_only_the_rates_of_parts_that_train(caplog):
    caplog.set_level("INFO")
    optimizer = {"type": "transformer", "base": {"type": "adamw", "lr": 0.01}, "encoder_lr": 0.002}
    changes = {"trainer.type": "finetune", "trainer.num_epochs": 1, "trainer.optimizer": optimizer}
    runs.build(runs.classifier_config(unfreezing(changes, schedule=["body"])))
    assert "(head) at a rate of 0.01." in caplog.text


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "linear_with_warmup", "warmup_steps": 2},
        {"type": "slanted_triangular", "cut_frac": 0.3},
        {"type": "reduce_on_plateau", "mode": "max", "patience": 0, "threshold": 9000},
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_a_thawed_group_follows_the_schedule(scheduler):
    changes = {
        "trainer.type": ...,
        "trainer.num_epochs": 3,
        "trainer.learning_rate_scheduler": scheduler,
        "trainer.optimizer.layer_decay": 0.5,
    }
    if scheduler["type"] == "reduce_on_plateau":
        changes["trainer.learning_rate_scheduler.threshold_mode"] = "abs"
    thawing = runs.watched(runs.lm_config(unfreezing(changes)), "thawing")
    assert thawing.rates == runs.watched(runs.lm_config(changes), "plain").rates
    assert len({tuple(rates) for rates in thawing.rates}) > 1
    assert "transformer.transformer.wpe.weight" in thawing.epochs[2] - thawing.epochs[1]


def test_slanted_triangular_keeps_its_own_unfreezing_under_a_bare_base():
    base = {"type": "adam", "parameter_groups": [[["transformer_model"], {}], [["_class"], {}]]}
    scheduler = {"type": "slanted_triangular", "gradual_unfreezing": True}
    changes = {"trainer.optimizer.base": base, "trainer.learning_rate_scheduler": scheduler}
    config = runs.classifier_config(changes)
    assert described(config, runs.watched(config).epochs) == ["head", "embeddings, layer.0-1, head"]
    with pytest.raises(ConfigurationError, match="gradual_unfreezing: true.*Remove that key"):
        runs.build(runs.classifier_config(unfreezing(changes)))


@pytest.mark.parametrize("decay", [1.0, 0.5])
@pytest.mark.parametrize("key", ["gradual_unfreezing", "discriminative_fine_tuning"])
def test_slanted_triangular_may_not_take_our_groups_for_layers(key, decay):
    changes = {
        "trainer.optimizer.layer_decay": decay,
        "trainer.optimizer.no_decay": True,
        "trainer.learning_rate_scheduler": {"type": "slanted_triangular", key: True},
    }
    with pytest.raises(ConfigurationError, match=f"{key}: true.*Remove"):
        runs.build(runs.lm_config(changes))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"schedule": ["layer.1", "layr.0"]}, "'schedule' names 'layr.0'.*Did you mean 'layer.0'"),
        ({"schedule": {"layer.1": 1}}, "nothing to train at the start.*tied to the embeddings"),
        ({"schedule": {"layer.1": -1}}, "'layer.1' the epoch -1"),
        ({"schedule": {"layer.1": 0, "layer.0-1": 1}}, "Name each part once"),
        ({"schedule": "layer.1"}, "must be a list"),
        ({"schedule": {"layer.1": 0}, "epochs_per_stage": 2}, "already gives epochs"),
        ({"epochs_per_stage": 1, "steps_per_stage": 2}, "Keep one"),
        ({"steps_per_stage": 0}, "'steps_per_stage' is 0"),
        ({"step_per_stage": 1}, "Did you mean 'steps_per_stage'"),
    ],
)
def test_mistakes_are_found_before_training(keys, message):
    with pytest.raises(ConfigurationError, match=message):
        runs.train(runs.lm_config(unfreezing(**keys)), dry_run=True)
