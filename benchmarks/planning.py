"""What `allennlp plan` costs on 8 billion weights, and how near its estimate is to a real run."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import transformers

from benchmarks import whole_runs
from benchmarks.training_speed import GPT2
from benchmarks.workloads import Workload

# The shape of Llama 3 8B.
LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def plan_a_large_model(text: str, folder: Path) -> None:
    transformers.LlamaConfig(**LLAMA).save_pretrained(folder / "llama")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder / "llama")
    work = Workload(str(folder / "llama"), text, 0.1, 1, 2048, checkpointing=True, precision="bf16")
    config = work.config()
    config["distributed"] = {"cuda_devices": list(range(8)), "ddp_accelerator": {"type": "fsdp"}}
    found = whole_runs.run("plan", whole_runs.saved(config, folder / "llama.json"))
    print(*found.output.split("\n\n")[1:3], sep="\n\n")
    print(f"\nThat plan took {found.seconds:.0f} s and {found.peak / 1e9:.2f} GB.\n")


def compare_with_a_run(work: Workload, folder: Path, libraries: int) -> None:
    config = work.config()
    config["trainer"]["max_steps"] = 4
    path = whole_runs.saved(config, folder / "config.json")
    planned = json.loads(whole_runs.run("plan", path, "--json").output)["memory_bytes"]["total"]
    measured = whole_runs.run("train", path, "-s", folder / "run", "--force").peak - libraries
    print(
        f"{work.model_name}, {work.rows} x {work.length}{', checkpointed' * work.checkpointing}: "
        f"planned {planned / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB above the libraries "
        f"({planned / measured:.2f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="data/reference.txt")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plan_a_large_model(args.text, Path(folder))
        libraries = whole_runs.run("recipe").peak
        print(f"The libraries take {libraries / 1e9:.2f} GB.")
        large = Workload(GPT2, args.text, 0.1, 8, 512)
        for work in (
            Workload(GPT2, args.text, 0.1),
            large,
            dataclasses.replace(large, checkpointing=True),
        ):
            compare_with_a_run(work, Path(folder), libraries)


if __name__ == "__main__":
    main()
