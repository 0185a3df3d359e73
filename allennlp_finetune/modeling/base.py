"""What our models share: a Hugging Face model, loaded from a checkpoint or out of an archive."""

import dataclasses
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Iterator, Mapping, Optional

import torch
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.models import Model
from allennlp.nn import InitializerApplicator
from torch import Tensor

from allennlp_finetune.hub import ADAPTER_CONFIG
from allennlp_finetune.modeling import building
from allennlp_finetune.modeling import lora as adapters
from allennlp_finetune.modeling.heads import HEADS
from allennlp_finetune.modeling.reloadable import (
    OMITTED,
    checksum,
    fill_omitted,
    leaves_weights_out,
)
from allennlp_finetune.modeling.speedups import speed_up
from allennlp_finetune.modeling.ties import untie_where_stored_apart
from allennlp_finetune.pretrained import position_limit
from allennlp_finetune.registration import CheckedKeys
from allennlp_finetune.snapshot import Folder, Snapshot

# Set while stored weights are being loaded. A recovered run has a snapshot too, but may have no
# checkpoint yet, and must then start from the pretrained weights.
_archive_folder: ContextVar[Optional[Folder]] = ContextVar("archive_folder", default=None)


class TransformerModel(CheckedKeys, Model):
    """It has no constructor of its own, since AllenNLP would take its arguments for keys."""

    speedups: bool
    #: The metrics that validation can be judged by: 1 where higher is better, and else -1.
    metric_signs: Mapping[str, int]
    #: For a config that has no `validation_metric`.
    default_validation_metric = "-loss"

    @contextmanager
    def _refusing_what_fails(self) -> Iterator[None]:
        """Not every family in transformers can be loaded, resized and run with each head."""
        recipe = self.recipe
        try:
            yield
        except (ConfigurationError, MemoryError, OSError):
            raise
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            keys = {
                "added_tokens": recipe.source.added_tokens,
                "config_overrides": recipe.config_overrides,
                "from_scratch": recipe.from_scratch,
            }
            suspects = " or ".join(f"'{key}'" for key, value in keys.items() if value)
            noun = HEADS.get(recipe.objective or "", HEADS["causal"]).noun
            raise ConfigurationError(
                f"'model_name' is {recipe.model_name!r}, which transformers cannot build and run "
                f"as a {noun} on text alone ({cause}). "
                + (f"Try it without {suspects}, or choose" if suspects else "Choose")
                + " another."
            ) from error

    def _build(
        self,
        recipe: building.Recipe,
        lora: Optional[adapters.Options],
        initializer: Optional[InitializerApplicator],
    ) -> None:
        self.recipe = recipe
        snapshot = Snapshot.find(_archive_folder.get(), recipe.source)
        is_stored = snapshot is not None and snapshot.model_name == recipe.model_name
        self._awaits_stored_weights = is_stored
        with self._refusing_what_fails():
            if snapshot is not None and is_stored:
                built = building.from_snapshot(recipe, snapshot)
            else:
                begun = Snapshot.find(self.serialization_dir, recipe.source)
                built = building.from_checkpoint(recipe, begun)
        self.transformer, self.tokenizer = built.transformer, built.tokenizer
        self.objective, self.provenance = built.objective, built.provenance
        self.reloadable, self._checkpoint_limit = built.reloadable, built.position_limit
        #: Of the rows, or of the prompts where a decoder has a limit of its own.
        self.position_limit = position_limit(self.transformer.config, "encoder")
        self.target_limit = position_limit(self.transformer.config, "decoder")
        self._is_sped_up = False
        if initializer is not None:
            initializer(self)
        # Kept out of the module tree, so that parameter names are the same with and without it.
        self.__dict__["adapted"] = self._adapt(lora, is_stored)
        #: The names of the weights that peft trains.
        self.adapter_names = [
            name for name, w in self.named_parameters() if self.adapted and w.requires_grad
        ]

    def _adapt(
        self, options: Optional[adapters.Options], is_stored: bool
    ) -> Optional[torch.nn.Module]:
        options = options and adapters.with_token_ids(options, self.tokenizer)
        stored = self.provenance.files.get(ADAPTER_CONFIG)
        if stored is not None:
            options = adapters.options_of_adapter(stored, options, self.objective)
        if options is None:
            return None
        if not is_stored:
            adapters.check_trainable(options)
        if stored is None or is_stored:
            adapted = adapters.add_lora(self.transformer, options, self.objective)
        else:
            tables = (
                self.transformer.get_input_embeddings(),
                self.transformer.get_output_embeddings(),
            )
            name, hub = self.recipe.model_name, self.recipe.source.hub
            adapted = adapters.load_adapter(self.transformer, name, hub.revision)
            if any(checksum(t.weight) not in self.reloadable.checksums for t in tables if t):
                self.provenance = dataclasses.replace(self.provenance, has_own_embeddings=True)
        adapted.active_peft_config.revision = self.provenance.commit
        return adapted

    @classmethod
    def _load(
        cls,
        config: Params,
        serialization_dir: Folder,
        weights_file: Optional[Folder] = None,
        cuda_device: int = -1,
    ) -> Model:
        # A checkpoint that leaves weights out is completed from the pretrained model.
        needs_base = leaves_weights_out(weights_file or Path(serialization_dir, "best.th"))
        token = _archive_folder.set(None if needs_base else serialization_dir)
        try:
            return super()._load(config, serialization_dir, weights_file, cuda_device).eval()
        finally:
            _archive_folder.reset(token)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        if prefix + OMITTED in state:
            fill_omitted(state, prefix, self.state_dict(), repr(self.provenance.base))
            del state[prefix + OMITTED]
        if self._awaits_stored_weights:
            self._awaits_stored_weights = False
            untie_where_stored_apart(self.transformer, state, f"{prefix}transformer")
        super()._load_from_state_dict(state, prefix, *args)

    def freeze_unsaved_weights(self) -> None:
        """Marian's sinusoids load as trainable, but `save_pretrained` leaves them out."""
        unsaved = getattr(self.transformer, "_keys_to_ignore_on_save", None) or ()
        for name, weight in self.transformer.named_parameters():
            if name in unsaved:
                weight.requires_grad_(False)

    def write_snapshot(self, serialization_dir: Folder) -> None:
        folder, recipe = Snapshot.folder_in(serialization_dir), self.recipe
        snapshot = Snapshot(folder, recipe.model_name, self.objective, self._checkpoint_limit)
        snapshot.write(recipe.source, self.transformer, self.tokenizer, self.provenance)

    def _speed_up(self) -> None:
        if self.speedups and not self._is_sped_up:
            speed_up(self.transformer)
            self._is_sped_up = True

    def check_length(self, length: int, key: str = "max_length") -> None:
        limit = self.position_limit if key == "max_length" else self.target_limit
        if limit is not None and length > limit:
            raise ConfigurationError(
                f"Rows have up to {length} tokens, but the model takes {limit}. "
                f"Set the reader's '{key}' to {limit} or less."
            )
