"""A task is all that training does in its own way for one kind of data, its objective included."""

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError, unknown_name
from glassformer.phrases import Phrase
from glassformer.training.tasks.conversations import ConversationTask
from glassformer.training.tasks.pairs import PairTask
from glassformer.training.tasks.preferences import PreferenceTask
from glassformer.training.tasks.task import Task
from glassformer.training.tasks.text import TextTask

TASKS: tuple[Task, ...] = (TextTask(), PairTask(), ConversationTask(), PreferenceTask())


def task_of(kind: str) -> Task:
    by_kind = {task.kind: task for task in TASKS}
    if kind not in by_kind:
        raise unknown_name(Phrase("kind of data"), kind, by_kind)
    return by_kind[kind]


def require_decoder(config: ModelConfig) -> None:
    if config.encoder_only:
        raise UserError(
            "This model is an encoder alone (encoder_only), as BERT is. Each place sees the "
            "next token, which every task here predicts, so it is neither trained nor scored. "
            "Use it with explain, cost or export, or name a model with a decoder."
        )
