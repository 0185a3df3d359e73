"""Checks and connects the components, once the trainer has them all. --dry-run gets this far."""

from allennlp.data import DataLoader
from allennlp.models import Model
from allennlp.training import GradientDescentTrainer

from allennlp_finetune.data.labelled.reader import TransformerClassifierReader
from allennlp_finetune.data.reader import TransformerLanguageModelReader
from allennlp_finetune.modeling.model import TransformerLanguageModel
from allennlp_finetune.modeling.tasks.model import TaskModel
from allennlp_finetune.training.attachment import AttachedCallback
from allennlp_finetune.training.checks import check_run
from allennlp_finetune.training.label_checks import balance_classes
from allennlp_finetune.training.loaders import pin_data, shuffle_whole_corpus
from allennlp_finetune.training.loop.schedules import agree_on_schedule
from allennlp_finetune.training.metric_check import check_validation_metric
from allennlp_finetune.training.parallel import follow_trainable_set
from allennlp_finetune.training.scheduler import CosineAnnealing


def _teach_reader_settings(model: Model, loader: DataLoader) -> None:
    """Archives and exports must carry what the data taught, such as the end tokens."""
    reader = getattr(loader, "reader", None)
    if isinstance(model, TransformerLanguageModel) and isinstance(
        reader, TransformerLanguageModelReader
    ):
        if reader.chat_template is not None:
            model.tokenizer.chat_template = reader.chat_template
        model.stop_at(reader.answer_ends(loader.data_path))
        # They were checked to be alike, and a SentencePiece vocabulary takes about 1 KB a token.
        reader.tokenizer = model.tokenizer
    if isinstance(model, TaskModel):
        if isinstance(reader, TransformerClassifierReader):
            # A pipeline that is asked to truncate then does so where training did.
            model.tokenizer.model_max_length = reader.max_length
        if model.is_balanced:
            balance_classes(model, loader)


def assemble(trainer: GradientDescentTrainer) -> None:
    pin_data(trainer.data_loader, trainer._validation_data_loader)
    shuffle_whole_corpus(trainer.data_loader)
    check_run(trainer)
    check_validation_metric(trainer)
    _teach_reader_settings(trainer.model, trainer.data_loader)
    for component in (trainer._learning_rate_scheduler, *trainer._callbacks):
        if isinstance(component, (CosineAnnealing, AttachedCallback)):
            component.attach(trainer)
    follow_trainable_set(trainer)
    agree_on_schedule(trainer._learning_rate_scheduler)
