"""Changes in libraries that break allennlp-models."""

import importlib
import importlib.util
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from allennlp_compat.patch import around, patch, replaced

_SLOW_BERT = "transformers.models.bert.tokenization_bert_legacy"
_SCORING_SCRIPTS = {
    f"allennlp_models.rc.tools.{name}" for name in ("narrativeqa", "orb", "orb_utils")
}


@patch(
    "allennlp.common.util",
    reason="three scoring scripts of allennlp-models register nothing, but on import they download "
    "NLTK data and need py-rouge, which needs the removed pkg_resources",
)
def unimported_scoring_scripts(module: ModuleType) -> None:
    @around(module, "import_module_and_submodules")
    def import_all(original: Any, package_name: str, exclude: Any = None) -> None:
        original(package_name, {*(exclude or ()), *_SCORING_SCRIPTS})


@patch(
    "allennlp_models.structured_prediction.dataset_readers.srl",
    reason="BertTokenizer is now the fast one, and transformers no longer writes vocab.txt",
    needed=lambda: importlib.util.find_spec(_SLOW_BERT) is not None,
)
def slow_tokenizer_for_srl(module: ModuleType) -> None:
    fast_class = module.BertTokenizer

    def from_pretrained(name: str) -> object:
        """The reader looks up each token in `vocab`, which a fast tokenizer builds anew."""
        fast = fast_class.from_pretrained(name)
        with tempfile.TemporaryDirectory() as folder:
            (vocab_file,) = fast.backend_tokenizer.model.save(folder)
            return importlib.import_module(_SLOW_BERT).BertTokenizerLegacy(
                vocab_file, do_lower_case=fast.do_lower_case, **fast.special_tokens_map
            )

    vars(module)["BertTokenizer"] = SimpleNamespace(from_pretrained=from_pretrained)


@patch(
    "allennlp_models.structured_prediction.dataset_readers.penn_tree_bank",
    reason="NLTK now reads a corpus only from the folders on its data path",
)
def treebank_outside_nltk_data(module: ModuleType) -> None:
    reader_class = module.BracketParseCorpusReader

    def read(root: str, fileids: list[str]) -> SimpleNamespace:
        import nltk.data

        # The file may be a link to another folder. NLTK's guard is opened only while it is read.
        path = Path(root, *fileids).resolve()
        with replaced(nltk.data, "path", [*nltk.data.path, str(path.parent)]):
            trees = list(reader_class(str(path.parent), [path.name]).parsed_sents())
        return SimpleNamespace(parsed_sents=lambda: trees)

    vars(module)["BracketParseCorpusReader"] = read


def _tuple_caches_are_gone() -> bool:
    cache = getattr(importlib.import_module("transformers"), "EncoderDecoderCache", None)
    return cache is not None and not hasattr(cache, "from_legacy_cache")


@patch(
    "allennlp_models.generation.models.bart",
    reason="the decoder's cache is now an object, and the beam search keeps it as tuples",
    needed=_tuple_caches_are_gone,
)
def bart_decoder_cache(module: ModuleType) -> None:
    to_dict = module.Bart._decoder_cache_to_dict

    def cache_to_dict(cache: Any) -> Any:
        return to_dict([[part for part in layer if part is not None] for layer in cache])

    module.Bart._decoder_cache_to_dict = staticmethod(cache_to_dict)

    @around(module.Bart, "_dict_to_decoder_cache")
    def dict_to_cache(original: Any, model: Any, tensors: Any) -> Any:
        return importlib.import_module("transformers").EncoderDecoderCache(original(model, tensors))
