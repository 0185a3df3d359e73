"""`allennlp recipe [NAME]`."""

import argparse
import re
import sys
from pathlib import Path

from allennlp.commands import Subcommand

from allennlp_finetune.registration import register, suggestion

_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"\(import '([\w.]+)'\)")


def _folder() -> Path:
    """A wheel has the configs inside the package, and a clone has them beside it."""
    inside = _PACKAGE / "training_config"
    return inside if inside.is_dir() else _PACKAGE.with_name("training_config")


def whole_config(path: Path) -> str:
    """With the files that it imports written out in it."""
    text = path.read_text(encoding="utf-8")
    return _IMPORT.sub(lambda match: f"(\n{whole_config(path.with_name(match[1]))})", text)


def _run(args: argparse.Namespace) -> None:
    paths = {path.stem: path for path in sorted(_folder().glob("*.jsonnet"))}
    if args.name is None:
        for name, path in paths.items():
            comment = " ".join(re.findall(r"^// (.*)", path.read_text(encoding="utf-8"), re.M))
            print(f"{name:<20}{re.split(r'(?<=[.?]) ', comment)[0]}")
        print("\nSave one with: allennlp recipe NAME > config.jsonnet")
    elif (name := args.name.removesuffix(".jsonnet")) in paths:
        print(whole_config(paths[name]), end="")
    else:
        sys.exit(
            f"allennlp recipe: there is no recipe {name!r}.{suggestion(name, paths)} The recipes "
            f"are: {', '.join(paths)}."
        )


@register(Subcommand, "recipe")
class Recipe(Subcommand):
    def add_subparser(
        self, parser: "argparse._SubParsersAction[argparse.ArgumentParser]"
    ) -> argparse.ArgumentParser:
        summary = "List the shipped configs, or print one whole."
        subparser = parser.add_parser(self.name, description=summary, help=summary)
        subparser.add_argument("name", nargs="?", help="the config to print")
        subparser.set_defaults(func=_run)
        return subparser
