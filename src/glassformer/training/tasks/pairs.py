"""Pairs: an encoder reads the source, and the decoder predicts the target."""

from collections.abc import Iterator, Sequence

from glassformer.step.batch import IGNORE, Batch
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.messages import Conversation
from glassformer.text.tokenizer import Tokenizer
from glassformer.training import sizing
from glassformer.training.examples import EncodedExample, in_groups
from glassformer.training.shown import Example
from glassformer.training.tasks.task import ExampleTask, Split


class PairTask(ExampleTask):
    kind = "pairs"
    has_encoder = True
    rules = sizing.Rules(
        vocabulary=sizing.vocabulary_of_words,
        shape=sizing.translator,
        dropout=sizing.Ramp(0.5, 0.17),
        token_splitting=sizing.Ramp(3, 0.4),
        label_smoothing=0.1,
        least_steps_per_pass=100,
        always_ties_embeddings=True,
        is_delicate=True,
    )

    def rows(
        self, tokenizer: Tokenizer, examples: Sequence[Conversation], account: Account
    ) -> Iterator[EncodedExample]:
        for group in in_groups(examples, 20_000):
            sources = tokenizer.encode_sources([pair.messages[0]["content"] for pair in group])
            targets = tokenizer.encode_targets([pair.messages[1]["content"] for pair in group])
            for source, target in zip(sources, targets, strict=True):
                yield EncodedExample([tokenizer.start_id, *target[:-1]], target, source)

    def shown(
        self, tokenizer: Tokenizer, example: Conversation, rejected: Sequence[Conversation]
    ) -> Example:
        source, target = (message["content"] for message in example.messages)
        text = f"{source}\n{target}"
        return Example(text, ((len(source) + 1, len(text)),))

    def with_split_tokens(self, batch: Batch, split: Split, seq: int) -> Batch:
        assert batch.source is not None and batch.source_real is not None
        source = split(batch.source.where(batch.source_real, IGNORE))
        if source.shape[1] > seq:
            return batch
        return batch._replace(source=source.clamp(min=0), source_real=source != IGNORE)

    def sample(self, bundle: Bundle, held_out: Batch) -> str:
        from glassformer.decode.translate import translate_lines

        assert held_out.source is not None and held_out.source_real is not None
        rows = zip(held_out.source[:3], held_out.source_real[:3], strict=True)
        sources = [bundle.tokenizer.decode(row[real].tolist()) for row, real in rows]
        targets = translate_lines(bundle, sources, beam=1)
        return "\n".join(map("{}\n  → {}".format, sources, targets))
