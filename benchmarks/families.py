"""Takes every causal and masked family of the installed transformers, tiny, through a whole job.

Its parts are held against autograd, a step against the plain model's gradients, the archive and
the export against the trained model, and batched generation against single prompts.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Callable

import torch
import transformers
from allennlp.commands.train import TrainModel, train_model
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import JsonDict
from allennlp.predictors import Predictor
from transformers.models.auto import modeling_auto

from allennlp_compat.patch import replaced
from allennlp_finetune import TransformerLanguageModel
from allennlp_finetune.exporting.verifying import SavedModelError
from allennlp_finetune.planning.structure import find_anatomy
from benchmarks.tiny_families import AUTO_CLASSES, save_tiny
from tests import tiny

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
IDS = torch.arange(5, 29)[None]


class Differs(Exception):
    pass


def config_for(objective: str) -> JsonDict:
    texts = tiny.sentences(8, shortest=3, longest=20)
    is_causal = objective == "causal"
    records = [
        {"prompt": "the cat", "completion": f" {t}"} if is_causal else {"text": t} for t in texts
    ]
    Path("data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = {"type": "transformer_lm", "model_name": "base", "objective": objective}
    keys["added_tokens"] = ["zebra"]  # type: ignore[assignment]
    return {
        "dataset_reader": {
            **keys,
            "max_length": 48,
            "packing": is_causal,
            "cache_directory": False,
        },
        "train_data_path": "data.jsonl",
        "model": {**keys, "mask_probability": 0.3},
        "data_loader": {"batch_size": 4},
        "trainer": {
            "type": "finetune",
            "max_steps": 1,
            "cuda_device": -1,
            "optimizer": {"type": "transformer", "base": {"type": "adamw", "lr": 1e-2}},
            "callbacks": [{"type": "export_transformer"}],
        },
    }


def check_parts(model: TransformerLanguageModel) -> None:
    """`embeddings` must have all that feeds the first block, and nothing that follows the last."""
    anatomy, weights = find_anatomy(model), dict(model.named_parameters())
    modules, outputs = dict(model.named_modules()), []
    blocks = [part for part in anatomy.parts if part.kind == "layer"]
    if not blocks:
        raise Differs("it has no blocks")
    paths = {re.match(r".*?(\.\d+)+(?=\.)|$", n)[0] for part in blocks for n in part.parameters}  # type: ignore[index]

    def watched(forward: Callable[..., object], *args: object, **keys: object) -> object:
        outputs.append(forward(*args, **keys))
        return outputs[-1]

    with ExitStack() as stack:  # hooks would miss SqueezeBERT, which calls `forward` itself
        for block in (modules[path] for path in paths if path):
            stack.enter_context(replaced(block, "forward", partial(watched, block.forward)))
        logits = model.transformer(input_ids=IDS, **model.traits.forward_options).logits

    def feeding(output: object) -> set[str]:
        leaves = torch.utils._pytree.tree_leaves(output)
        sums = [t.sum() for t in leaves if torch.is_tensor(t) and t.requires_grad]
        if not sums:  # HRM runs its first cycles without autograd, and Reformer all its blocks
            return set()
        live = {name: weight for name, weight in weights.items() if weight.requires_grad}
        found = torch.autograd.grad(sums, [*live.values()], retain_graph=True, allow_unused=True)
        return {name for name, gradient in zip(live, found) if gradient is not None}

    first, every = feeding(outputs[0]), feeding(outputs)
    late = set(anatomy.of_kind("final_norm", "pooler", "head"))
    if any(part.name.startswith("decoder.") for part in blocks):
        late -= {name for name in late if ".encoder." in name}  # `final_norm` is both stacks'
    after = feeding(logits) - every if every else set()
    wrong = (every & late) | after & set(anatomy.of_kind("embeddings"))
    wrong |= first - set(anatomy.of_kind("embeddings")) - set(blocks[0].parameters)
    if wrong:
        raise Differs(f"autograd puts {min(wrong)} in another part")


def check_step(run: TrainModel) -> None:
    """The fast path on packed rows, against the plain one with each record alone."""
    model, batch = run.model, next(iter(run.trainer.data_loader))
    model.train(model.transformer.config.model_type == "reformer")  # its only way to a gradient
    model.mask_seed = 0
    if "position_ids" in batch and model.traits.isolates_records:
        real = batch["attention_mask"]
        starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0]
        pieces = zip(*(batch[k][real].tensor_split(starts) for k in ("input_ids", "target_mask")))
        alone = [{"input_ids": ids[None], "target_mask": mask[None]} for ids, mask in pieces]
    else:
        alone = [batch]
    gradients = []
    for model.speedups, batches in ((False, alone), (True, [batch])):
        model.zero_grad(set_to_none=True)
        for one in batches:
            result = model(**one)
            (result["loss"] * result["num_tokens"]).backward()
        parts = [w.grad.to_dense() if w.grad is not None else w * 0 for w in model.parameters()]
        gradients.append(torch.cat([part.flatten() for part in parts]))
    error = float((gradients[0] - gradients[1]).norm() / gradients[0].norm())
    if not error < 1e-3:
        raise Differs(f"a step's gradient is {error:.1%} off")


def check_saved(trained: TransformerLanguageModel, objective: str) -> None:
    os.rename("base", "gone")
    predictor = Predictor.from_path("run/model.tar.gz")
    exported = AUTO_CLASSES[objective].from_pretrained("run/transformer")
    options = trained.traits.forward_options
    ids = torch.cat([IDS, torch.tensor([trained.tokenizer.encode("zebra")])], dim=1)
    logits = []
    for one in (trained.transformer, predictor._model.transformer, exported):
        torch.manual_seed(0)
        logits.append(one.eval()(input_ids=ids, **options).logits)
    for name, found in zip(("archive", "export"), logits[1:]):
        if not torch.allclose(found, logits[0], atol=1e-4, rtol=1e-4):
            raise Differs(f"the {name} has other logits")
    if objective == "causal":
        prompts = [
            {"prompt": t, "max_new_tokens": 5} for t in ("the", *tiny.sentences(2, 1, 9, 30))
        ]
        if predictor.predict_batch_json(prompts) != [predictor.predict_json(p) for p in prompts]:
            raise Differs("a batch generates other tokens")


def judge(family: str, objective: str) -> tuple[str, str]:
    tokenizer = tiny.causal_tokenizer() if objective == "causal" else tiny.masked_tokenizer()
    if problem := save_tiny(family, objective, tokenizer, Path("base")):
        return "not built tiny", problem
    config = config_for(objective)
    try:
        is_own = len(transformers.AutoTokenizer.from_pretrained("base")) == len(tokenizer)
    except Exception:
        is_own = False
    if not is_own:  # the family insists on its own tokenizer's class, which cannot read this one
        tokenizer.save_pretrained("tokens")
        for keys in (config["dataset_reader"], config["model"]):
            keys["tokenizer_name"] = "tokens"
        for path in Path("base").glob("tokenizer*"):
            path.unlink()
    is_built = False
    try:
        run = TrainModel.from_params(
            Params(config).duplicate(), serialization_dir="b", local_rank=0
        )
        is_built = True
        check_parts(run.model.eval())
        check_step(run)
        check_saved(train_model(Params(config), "run"), objective)
    except (Differs, SavedModelError) as error:
        return "DIFFERS", str(error)
    except Exception as error:
        if isinstance(error, ConfigurationError) and not is_built:
            return "refused", error.message
        place = traceback.extract_tb(error.__traceback__)
        ours = [frame.name for frame in place if "site-packages" not in frame.filename]
        return "RAW ERROR", f"{'/'.join(ours[1:])}: {error!r}"
    return "passed", ""


def quietly_judged(job: tuple[str, str]) -> tuple[str, str, str]:
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder), open(os.devnull, "w") as null:
        with redirect_stdout(null), redirect_stderr(null):
            return f"{job[0]} ({job[1]})", *judge(*job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for families' names")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    args = parser.parse_args()
    jobs = [(f, o) for o in FAMILIES for f in FAMILIES[o] if re.search(args.only, f)]
    verdicts = defaultdict(list)
    # A process for each, since a family may leave the libraries changed.
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=1) as pool:
        for name, verdict, detail in pool.imap(quietly_judged, jobs):
            verdicts[verdict].append(name)
            if verdict != "passed":
                print(f"{name}: {verdict}. {detail[:300]}", flush=True)
    print(f"transformers {transformers.__version__}: {len(jobs)} families")
    for verdict, names in verdicts.items():
        print(f"{len(names):4}  {verdict}")
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
