"""Peak memory of the reader on records near its limit, each file in a process of its own."""

import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.turns import peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The kettle is on, and the tea is nearly ready. "
#: (what is repeated, characters in a record, records, whether it is a chat)
FILES = {
    "one short completion": (SENTENCE, 100, 1, False),
    "256 completions of 100,000 characters": (SENTENCE, 100_000, 256, False),
    "one of 31 million": (SENTENCE, 31_000_000, 1, False),
    "the same, with no space": ("x", 31_000_000, 1, False),
    "the same, in Chinese": ("水开了，茶快好了。", 31_000_000, 1, False),
    "the same, as a chat's reply": (SENTENCE, 31_000_000, 1, True),
}


def read(path: str) -> str:
    from allennlp_finetune import TransformerLanguageModelReader

    logging.disable(logging.WARNING)
    started = time.perf_counter()
    list(TransformerLanguageModelReader(MODEL, cache_directory=False).read(path))
    return f"peak {peak_memory() / 1e6:,.0f} MB, {time.perf_counter() - started:.0f} s"


def main() -> None:
    if sys.argv[1:]:
        print(read(sys.argv[1]))
        return
    for name, (unit, length, count, is_chat) in FILES.items():
        prompt = [{"role": "user", "content": "Tea?"}] if is_chat else "Tea? "
        record = {"prompt": prompt, "completion": unit * (length // len(unit))}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "records.jsonl")
            path.write_text(f"{json.dumps(record, ensure_ascii=False)}\n" * count, encoding="utf-8")
            command = [sys.executable, "-m", "benchmarks.long_records", str(path)]
            found = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        print(f"{name}: {found.strip()}", flush=True)


if __name__ == "__main__":
    main()
