"""GPT-2 on two CPU workers under DDP and under FSDP: each worker's peak memory, and the speed.

A peak is of the worker's whole life: loading, steps, validation, checkpoints and the export.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import whole_runs
from benchmarks.workloads import Workload

MODEL = "openai-community/gpt2"
ACCELERATORS = {"DDP": "torch", "FSDP": "fsdp"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="data/reference.txt")
    parser.add_argument("--rows", type=int, default=2, help="of 256 tokens, for each worker")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = Workload(MODEL, args.text, 0.1, args.rows).config()
    config["dataset_reader"]["allow_overlap"] = True
    config["validation_dataset_reader"] = {**config["dataset_reader"], "max_instances": 4}
    config["validation_data_path"] = args.text
    config["trainer"].update(max_steps=args.steps, callbacks=["export_transformer"])
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    found: dict[str, list[list[float]]] = {name: [] for name in ACCELERATORS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.rounds):
            for name, kind in ACCELERATORS.items():
                config["distributed"] = {
                    "cuda_devices": [-1, -1],
                    "ddp_accelerator": {"type": kind},
                }
                path, out = whole_runs.saved(config, Path(folder, "c.json")), Path(folder, "run")
                peaks = whole_runs.run(
                    "train", path, "-s", out, environment=environment
                ).worker_peaks
                speed = whole_runs.metrics_in(out)["training_tokens_per_second"]
                found[name].append([speed, *peaks])
                shutil.rmtree(out)
    medians = {name: list(map(statistics.median, zip(*rounds))) for name, rounds in found.items()}
    for name, (speed, *sizes) in medians.items():
        print(f"{name}: {speed:.0f} tokens a second; peaks", *(f"{s / 1e9:.2f} GB" for s in sizes))
    ratios = [f"{ours / theirs:.2f}x" for ours, theirs in zip(medians["FSDP"], medians["DDP"])]
    print(f"FSDP / DDP: speed {ratios[0]}; peaks", *ratios[1:])


if __name__ == "__main__":
    main()
