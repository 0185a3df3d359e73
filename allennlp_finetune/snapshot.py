"""The config and tokenizer that an archive carries, so that it opens without its checkpoint.

They lie in a hidden folder inside `vocabulary/`, which AllenNLP archives whole and skips when it
reads the vocabulary.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import transformers
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.atomic import atomically
from allennlp_finetune.pretrained import TokenizerSource

FORMAT = 1
_GENERATION = "generation_config.json"
_FOLDER = Path("vocabulary", ".transformer_lm")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    model_name: str
    objective: str
    #: The checkpoint's own limit, before `config_overrides`: the reader's default follows it.
    position_limit: Optional[int]

    @classmethod
    def find(cls, serialization_dir: Any, source: TokenizerSource) -> Optional["Snapshot"]:
        """The snapshot in a run folder or an unpacked archive, if it holds this tokenizer."""
        if serialization_dir is None or not Path(serialization_dir, _FOLDER).is_dir():
            return None
        folder = Path(serialization_dir, _FOLDER)
        manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        if manifest["format"] > FORMAT:
            raise ConfigurationError(
                f"This model is stored in format {manifest['format']}, and this version of "
                f"allennlp_finetune reads up to {FORMAT}. Upgrade allennlp_finetune."
            )
        if manifest["tokenizer"] != [source.name, list(source.added_tokens)]:
            return None
        return cls(
            folder, manifest["model_name"], manifest["objective"], manifest["position_limit"]
        )

    def write(self, source: TokenizerSource, transformer: Any, tokenizer: Any) -> None:
        if self.folder.is_dir():
            return  # a recovered run has it already
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        manifest = {
            "format": FORMAT,
            "model_name": self.model_name,
            "tokenizer": [source.name, list(source.added_tokens)],
            "objective": self.objective,
            "position_limit": self.position_limit,
        }
        with atomically(self.folder) as partial:
            transformer.config.save_pretrained(str(partial / "model"))
            if getattr(transformer, "generation_config", None) is not None:
                transformer.generation_config.to_json_file(partial / "model" / _GENERATION)
            tokenizer.save_pretrained(str(partial / "tokenizer"))
            (partial / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")

    @staticmethod
    def folder_in(serialization_dir: Any) -> Path:
        return Path(serialization_dir, _FOLDER)

    def config(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(str(self.folder / "model"))
        config.name_or_path = self.model_name
        return config

    def restore_generation_config(self, transformer: Any) -> None:
        if (self.folder / "model" / _GENERATION).exists() and hasattr(
            transformers, "GenerationConfig"
        ):
            folder = str(self.folder / "model")
            transformer.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(str(self.folder / "tokenizer"))
