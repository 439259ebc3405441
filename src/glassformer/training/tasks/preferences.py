"""Preference records: the model learns by DPO to favour each chosen answer over a rejected one."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from glassformer.step.batch import Batch
from glassformer.step.dpo import DPO
from glassformer.step.learner import MakeObjective
from glassformer.text.account import Account
from glassformer.text.chat import for_training
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.messages import Preference
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.batches import PreferenceTable
from glassformer.training.examples import EncodedExample, preference_rows
from glassformer.training.recipe import Recipe
from glassformer.training.shown import Example
from glassformer.training.sizing import Rules
from glassformer.training.tasks.conversations import first_question
from glassformer.training.tasks.task import ExampleTask, Prompt


class PreferenceTask(ExampleTask[Preference]):
    kind = "preferences"
    # At LoRA's full rate, DPO's loss falls faster, but the chosen answers become less likely too.
    rules = Rules(fine_tuning_rate=0.1, lora_rate=0.3)
    has_reference = True
    table = PreferenceTable
    n_sequences = 2

    def objective(self, recipe: Recipe) -> MakeObjective:
        return partial(DPO, beta=recipe.dpo_beta)

    def tokenizer(self, plain: Tokenizer) -> Tokenizer:
        return for_training(plain)

    def rows(
        self, tokenizer: Tokenizer, examples: Sequence[Preference], account: Account
    ) -> Iterator[EncodedExample]:
        return chain.from_iterable(preference_rows(tokenizer, examples, account))

    def shown(self, tokenizer: Tokenizer, example: Preference) -> Example:
        chosen, rejected = encode_conversations(tokenizer, example)
        return Example(chosen.text, tuple(chosen.spans), rejected=tuple(rejected.answers))

    def prompt(self, tokenizer: Tokenizer, example: Batch) -> Prompt:
        return first_question(tokenizer, example.ids[0, 0].tolist(), example.labels[0, 0].tolist())
