"""`allennlp export-transformer ARCHIVE DIR`."""

import argparse
from pathlib import Path
from typing import Any

from allennlp.commands import Subcommand
from allennlp.models import load_archive

from allennlp_finetune.commands.quiet import quietly
from allennlp_finetune.exporting.exportable import find_exportable
from allennlp_finetune.exporting.folder import check_destination, export
from allennlp_finetune.registration import register


def _run(args: argparse.Namespace) -> None:
    with quietly("export-transformer"):
        check_destination(args.directory)
        model = load_archive(args.archive, overrides=args.overrides).model
        exportable = find_exportable(model, args.module, args.adapter_only)
        difference = export(exportable, args.directory, args.adapter_only, verify=True)
    print(
        f"Exported to {args.directory}. Loaded again from there, its outputs differ from the "
        f"archive's by at most {difference:.1e}."
    )


@register(Subcommand, "export-transformer")
class ExportTransformerCommand(Subcommand):
    def add_subparser(self, parser: Any) -> argparse.ArgumentParser:
        summary = "Write the transformer in an archive as a Hugging Face folder."
        subparser = parser.add_parser(self.name, description=summary, help=summary)
        subparser.add_argument("archive", help="a model.tar.gz, or a run's folder")
        subparser.add_argument("directory", type=Path, help="a new or empty folder")
        subparser.add_argument("--module", help="which transformer, if the model has several")
        subparser.add_argument(
            "--adapter-only", action="store_true", help="write the LoRA adapter, not merged weights"
        )
        subparser.add_argument("-o", "--overrides", default="", help="as for `allennlp evaluate`")
        subparser.set_defaults(func=_run)
        return subparser
