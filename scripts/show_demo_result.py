"""Prints how a language-model run went: python scripts/show_demo_result.py RUN_DIR"""

import json
import sys
from pathlib import Path


def main(run: Path) -> None:
    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    before, after = metrics["initial_validation_perplexity"], metrics["best_validation_perplexity"]
    print(
        f"\nHeld-out perplexity: {before:.1f} before, {after:.1f} after ({after / before - 1:+.0%})"
    )
    print(f"The model, for transformers: {run / 'transformer'}")
    print(f"The archive, for allennlp:   {run / 'model.tar.gz'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
