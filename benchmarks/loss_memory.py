"""The memory that the fused loss needs beside its inputs, at one batch size and at ten times it."""

import re
from pathlib import Path

import torch

from allennlp_finetune import LanguageModelHead
from benchmarks.turns import peak_memory

WIDTH, VOCABULARY = 768, 50257


def main() -> None:
    head = LanguageModelHead(WIDTH, VOCABULARY, bias=False, label_smoothing=0.1)
    for tokens in (1024, 10240):
        head.zero_grad(set_to_none=True)
        hidden = torch.randn(tokens, WIDTH, requires_grad=True)
        targets = torch.randint(VOCABULARY, (tokens,))
        peak_memory()
        before = int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        head(hidden, targets).loss.backward()
        print(
            f"{tokens:,} targets: {(peak_memory() - before) / 1e6:.0f} MB with the gradients; "
            f"their logits alone would be {tokens * VOCABULARY * 4 / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
