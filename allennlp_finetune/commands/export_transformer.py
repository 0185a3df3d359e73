"""`allennlp export-transformer ARCHIVE DIR`."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from allennlp.commands import Subcommand

from allennlp_finetune.commands.quiet import quietly
from allennlp_finetune.console import errors_as_messages
from allennlp_finetune.data.errors import RecordError
from allennlp_finetune.exporting.archiving import open_on_host
from allennlp_finetune.exporting.companions import Training, left_out
from allennlp_finetune.exporting.exportable import find_exportable
from allennlp_finetune.exporting.folder import (
    check_destination,
    check_holds_no_export,
    check_spares_base,
    export,
)
from allennlp_finetune.exporting.verifying import SavedModelError
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.registration import register


def _run(args: argparse.Namespace) -> None:
    with quietly("export-transformer"):
        check_destination(args.directory)
        if not args.force:
            check_holds_no_export(args.directory)
        archive = open_on_host(args.archive, args.overrides)
        model, reader = archive.model, archive.dataset_reader
        if isinstance(model, TransformerLanguageModel) and getattr(reader, "chat_template", None):
            with suppress(RecordError):  # an archive of release 57c1cdd does not know its ends
                model.stop_at(reader.end_ids(is_chat=True))
        paths = {"Training": "train_data_path", "Validation": "validation_data_path"}
        config = archive.config.params
        training = Training.of(
            reader, {n: config[key] for n, key in paths.items() if config.get(key)}
        )
        exportable = find_exportable(model, args.module, args.adapter_only)
        check_spares_base(exportable, args.directory)
    with errors_as_messages():
        try:
            difference = export(exportable, args.directory, args.adapter_only, True, training)
        except SavedModelError as error:
            problem = f"Opened again, {error.message}; nothing was exported."
            raise SavedModelError(problem) from error
    print(
        f"Exported to {args.directory}. Loaded again from there, its outputs differ from the "
        f"archive's by at most {difference:.1e}.",
        *left_out(exportable, training, args.adapter_only),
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
        subparser.add_argument(
            "--force", action="store_true", help="replace an export that is there"
        )
        subparser.add_argument("-o", "--overrides", default="", help="as for `allennlp evaluate`")
        subparser.set_defaults(func=_run)
        return subparser
