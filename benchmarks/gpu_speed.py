"""`allennlp train` beside the Hugging Face Trainer on one GPU, with nothing to download.

The models have the shapes of GPT-2 and BERT base and random weights, and the text is random words.
Neither changes what a step costs.
"""

import argparse
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from benchmarks.training_speed import compare
from benchmarks.workloads import Workload

_SPECIAL = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "eos", "mask")}


def write_checkpoint(model: transformers.PreTrainedModel, folder: Path) -> None:
    words = [*_SPECIAL.values(), *map(str, range(model.config.vocab_size - len(_SPECIAL)))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL).save_pretrained(
        folder
    )
    model.save_pretrained(folder)


def write_text(path: Path, word_count: int) -> None:
    words = [str(number) for number in random.Random(0).choices(range(30000), k=word_count)]
    path.write_text("\n".join(" ".join(words[i : i + 200]) for i in range(0, word_count, 200)))


def main() -> None:
    # The model, the precision, and the rows of a step with their length.
    settings = {
        "causal": ("gpt2", "bf16", 16, 1024),
        "causal-small": ("gpt2", "bf16", 4, 256),
        "causal-fp32": ("gpt2", "fp32", 8, 512),
        "masked": ("bert", "bf16", 32, 512),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(settings), default=list(settings))
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing was measured.")
        return
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(transformers.GPT2LMHeadModel(transformers.GPT2Config()), folder / "gpt2")
        write_checkpoint(transformers.BertForMaskedLM(transformers.BertConfig()), folder / "bert")
        text = folder / "text.txt"
        for title in args.only:
            model, precision, rows, length = settings[title]
            write_text(text, (args.rounds + 4) * rows * length)
            work = Workload(
                str(folder / model),
                str(text),
                0.1,
                rows,
                length,
                cuda_device=0,
                precision=precision,
            )
            compare(f"{title} ({precision})", work, ["Trainer"], args.rounds)


if __name__ == "__main__":
    main()
