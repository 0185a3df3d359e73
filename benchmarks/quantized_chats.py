"""SmolLM2 with LoRA on a quantised base: its perplexity, its archive, and a recovery."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch

from benchmarks import whole_runs
from benchmarks.training_speed import SMOL
from benchmarks.workloads import Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, default="data/chats.jsonl", help="one on each line")
    parser.add_argument("--quantization", choices=["nf4", "int8"], default="nf4")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    lines = args.chats.read_bytes().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as name:
        train, held_out, run, again = (Path(name, one) for one in ("a.jsonl", "b.jsonl", "c", "d"))
        train.write_bytes(b"".join(lines[:-20]))
        held_out.write_bytes(b"".join(lines[-20:]))
        config = Workload(SMOL, str(train), rows=2).config()
        config.update(train_data_path=str(train), validation_data_path=str(held_out))
        lora = {"r": 8, "target_modules": "all-linear", "lora_dropout": 0.05}
        config["model"].update(quantization=args.quantization, lora=lora)
        config["trainer"]["optimizer"]["base"].update(type="adamw_8bit", lr=1e-3)
        config["trainer"].update(max_steps=args.steps, validate_first=True)
        config["trainer"]["callbacks"] = ["export_transformer"]
        config["trainer"]["checkpointer"] = {"save_every_num_batches": args.steps - 2}
        path = whole_runs.saved(config, Path(name, "config.json"))
        print(whole_runs.run("train", path, "-s", run).output)
        scores = Path(name, "scores.json")
        whole_runs.run("evaluate", run / "model.tar.gz", held_out, "--output-file", scores)
        shutil.copytree(run, again)
        for file in [*again.glob(f"*_b{args.steps}.th"), again / "best.th", again / "metrics.json"]:
            file.unlink()
        whole_runs.run("train", path, "-s", again, "--recover")
        first, second = (torch.load(folder / "best.th") for folder in (run, again))
        metrics = whole_runs.metrics_in(run)
        config["model"].update(model_name=str(run / "transformer"), quantization=None, lora=None)
        config["trainer"].update(max_steps=1, callbacks=[], checkpointer={})
        whole_runs.run("train", whole_runs.saved(config, path), "-s", Path(name, "merged"))
        merged = whole_runs.metrics_in(Path(name, "merged"))["initial_validation_perplexity"]
        print(
            f"Held-out perplexity: {metrics['initial_validation_perplexity']:.4f} before, "
            f"{metrics['best_validation_perplexity']:.4f} after, {merged:.4f} "
            "from the merged export, and "
            f"{json.loads(scores.read_text())['perplexity']:.4f} from the archive. The recovered "
            f"run has the same bits: {all(torch.equal(first[key], second[key]) for key in first)}."
        )


if __name__ == "__main__":
    main()
