"""The user's text -> what the model reads and should answer, with a note of each assumption."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
from tokenizers.models import WordPiece

from glassformer.decode.beam import beam_search
from glassformer.decode.direct import WholeRows
from glassformer.decode.eager import EagerState
from glassformer.decode.state import State
from glassformer.decode.translate import Choices, Translator
from glassformer.errors import UserError
from glassformer.explanation.records import Example, LessonNote, Tokens
from glassformer.explanation.story.sentences import wording
from glassformer.explanation.subject import LessonModel
from glassformer.explanation.vocabulary import (
    END,
    MASK,
    START,
    Words,
    lone_names,
    mask_token,
    running_names,
)
from glassformer.language import LANGUAGES, Language
from glassformer.model import Transformer
from glassformer.step.batch import IGNORE, Batch
from glassformer.store.bundle import Bundle
from glassformer.text.tokenizer import require_unicode

MAX_TOKENS = 128  # attention's tables grow with the square of this
LESSON_SOURCE, LESSON_TARGET = [3, 7, 12, 5, 9], [15, 8, 4]
_READERS_BONUS = 1.7  # another language's sample must have this many times the bytes a token

Text = str | Sequence[int]  # ids are read as they are, with no token added
Namer = Callable[[Sequence[int]], list[str]]


@dataclass(frozen=True)
class Continued:
    """A text, and the tokens that the model has written since."""

    text: Text | None
    ids: Sequence[int]


class ExampleMaker:
    """Encodes with the model's tokenizer, or with words taken from the text if it has none."""

    def __init__(self, subject: LessonModel, language: Language, is_stock: bool) -> None:
        self.is_stock = is_stock
        self.config, self.bundle, self.task = subject.model.config, subject.bundle, subject.task
        self.language, self.samples = language, wording(language)["samples"]
        self.notes: list[LessonNote] = []
        self.text: Text = ""  # of the example, as they were given
        self.target: Text | None = None
        self.limit = min(MAX_TOKENS, self.config.context)
        self.end_id = self.bundle.tokenizer.end_id if self.bundle else END
        if self.bundle:
            self.name_each: Namer = partial(lone_names, self.bundle.tokenizer)
            self.name_text: Namer = partial(running_names, self.bundle.tokenizer)
            self.name_source: Namer = self.name_text
        else:
            self.words = self.source_words = Words(self.config.vocab_size)
            if self.config.source_vocab_size:
                self.source_words = Words(self.config.source_vocab_size)
            self.name_each = self.name_text = self.words.names
            self.name_source = self.source_words.names

    def make(self, text: Text | Continued | None, target: Text | None) -> Example:
        if isinstance(text, Continued):
            example = self._continued(text.text, [*self._checked("ids", text.ids)], target)
            self.notes = [x for i, x in enumerate(self.notes) if x not in self.notes[:i]]
            return example
        text = None if text is None else self._checked("--text", text, is_source=True)
        target = None if target is None else self._checked("--target", target)
        if text is None and target is None and self._suits_the_lesson():
            return self._lesson()
        if text is None:
            text, answer = self._sample()
            target = answer if target is None else target
            self.notes.append(LessonNote("default_text"))
        if self.bundle or isinstance(text, str):
            self.notes.append(LessonNote(self._note_on_names()))
        self.text, self.target = text, target
        return self._example(text, target)

    def beside(self, example: Example, other: Text, same_length: bool) -> Example:
        """The example with another text, and the same target."""
        other, notes, self.notes = self._checked("--other", other, is_source=True), self.notes, []
        if example.source:
            ids = self._source(other)
            source = Tokens(ids, self.name_source(ids))
            twin = replace(example, text=self._spelled(other, self.name_source), source=source)
        elif self.config.encoder_only:
            twin = self._masked(other, None)
        else:
            twin = self._prose(other, self.target)
        cuts = [note.facts for note in self.notes if note.key == "cut_text"]
        self.notes = [*notes, *(LessonNote("cut_other", facts) for facts in cuts)]
        ours, theirs = example.source or example.inputs, twin.source or twin.inputs
        if same_length and len(ours.ids) != len(theirs.ids):
            raise UserError(
                "Values are taken position by position, so both texts need as many tokens. "
                "The text has {n}: {ours}. The other has {m}: {theirs}. Reword either.",
                n=len(ours.ids),
                ours=" ".join(ours.names),
                m=len(theirs.ids),
                theirs=" ".join(theirs.names),
            )
        return twin

    def with_target(self, target: Text) -> Example:
        """The example with the same text, and another target."""
        notes, self.notes = self.notes, []
        twin, self.notes = self._example(self.text, self._checked("--versus", target)), notes
        return twin

    def spellings(self, word: str, is_source: bool) -> list[list[int]]:
        """The ids that a word may have in a text."""
        if not self.bundle:
            return [(self.source_words if is_source else self.words).encode(word)[0]]
        forms = (word, word.strip(), f" {word.strip()}")
        special = self.bundle.tokenizer.special_ids.get(word.strip())
        return [[special]] if special is not None else [*map(self.bundle.tokenizer.encode, forms)]

    def plain_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that open what the main stack reads, and all that stand for text."""
        size = self.config.vocab_size
        if not self.bundle:
            return [START] if self.config.has_encoder else [], [*range(START + 1, size)]
        tokenizer = self.bundle.tokenizer
        special = {*tokenizer.special_ids.values()}
        start = [tokenizer.start_id] if self.config.has_encoder else tokenizer.encode_prompt("a")
        plain = [x for x in range(min(size, tokenizer.vocab_size)) if x not in special]
        return [x for x in start[:1] if x in special], plain

    def _continued(self, text: Text | None, ids: list[int], target: Text | None) -> Example:
        """By ids, with this maker, so that a made vocabulary keeps its words."""
        if self.config.encoder_only:
            raise UserError("An encoder alone writes no text, so it has no next token.")
        if self.config.has_encoder:
            end = self.end_id
            ends = self.bundle.tokenizer.end_ids if self.bundle else [END]
            # With no target, a trained model would first write a translation of its own.
            labels = self.make(text, [end] if target is None and self.bundle else target).labels.ids
            written = [] if target is None else labels[: -1 if labels[-1] in ends else None]
            self.notes = [note for note in self.notes if note.key != "copied_target"]
            return self._example(self.text, [*written, *ids, end])
        self.make(text, target)
        if self.target is not None:
            return self._example(self.text, self._encode(self.target)[0] + ids)
        return self._example(self._encode(self.text, is_prompt=True)[0] + ids, None)

    def _example(self, text: Text, target: Text | None) -> Example:
        if self.config.encoder_only:
            return self._masked(text, target)
        return self._pair(text, target) if self.config.has_encoder else self._prose(text, target)

    def _note_on_names(self) -> str:
        if not self.bundle:
            return "made_vocabulary"
        is_word_piece = isinstance(self.bundle.tokenizer.backend.model, WordPiece)
        return "word_pieces" if is_word_piece else "token_marks"

    def _sample(self) -> tuple[str, str | None]:
        """A text, and for an encoder alone the word that it hides, if that is one token."""
        if self.config.has_encoder:
            return self.task + self.samples["source"], None
        samples = wording(self._sample_language())["samples"]
        if not self.config.encoder_only:
            return samples["text"], None
        is_one_token = not self.bundle or len(self.bundle.tokenizer.encode(samples["hidden"])) == 1
        return samples["masked"], samples["hidden"] if is_one_token else None

    def _sample_language(self) -> Language:
        """The reader's, unless the vocabulary suits another far better."""
        if not self.bundle:
            return self.language
        tokenizer = self.bundle.tokenizer

        def fit(language: Language) -> tuple[bool, float]:
            text = wording(language)["samples"]["text"]
            ids, bonus = tokenizer.encode(text), _READERS_BONUS if language == self.language else 1
            knows_all = set(ids).isdisjoint(tokenizer.special_ids.values())  # such as [UNK]
            return knows_all, bonus * len(text.encode()) / len(ids)

        return max(LANGUAGES, key=fit)

    def _suits_the_lesson(self) -> bool:
        if self.bundle or not self.config.has_encoder or self.limit < len(LESSON_SOURCE):
            return False
        return min(self.source_words.size, self.words.size) > max(LESSON_SOURCE + LESSON_TARGET)

    def _lesson(self) -> Example:
        text, target = self.samples["source"], self.samples["target"]
        self.text, self.target = text, target
        self.source_words.assign(text, LESSON_SOURCE)
        self.words.assign(target, LESSON_TARGET)
        self.notes.append(LessonNote("named_ids"))
        return self._shifted(text, target, LESSON_SOURCE, [START, *LESSON_TARGET, END])

    def _pair(self, text: Text, target: Text | None) -> Example:
        source = self._source(text)
        start = self.bundle.tokenizer.start_id if self.bundle else START
        if target is None and self.bundle:
            labels = self._translate(self.bundle, source)
            return self._shifted(text, labels, source, [start, *labels])
        if target is None:
            target = self._checked("--target", text)
            self.notes.append(LessonNote("copied_target"))
        if not isinstance(target, str):
            labels = self._cut("cut_target", [*target])
        elif self.bundle:
            whole = self.bundle.tokenizer.encode_targets([target.strip()])[0]
            labels = self._cut("cut_target", whole)
        else:
            ids, total = self.words.encode(target)
            labels = self._cut("cut_target", [*ids, END] if len(ids) == total else ids, total + 1)
        return self._shifted(text, target, source, [start, *(labels or [END])])

    def _source(self, text: Text) -> list[int]:
        if not isinstance(text, str):
            return self._cut("cut_text", [*text])
        if not self.bundle:
            return self._cut("cut_text", *self.source_words.encode(text))
        tokenizer = self.bundle.tokenizer
        whole = tokenizer.encode_sources([text.strip()], markup=True)[0]  # as `generate` does
        source = self._cut("cut_text", whole)
        if whole and whole[-1] in tokenizer.end_ids:
            source[-1] = whole[-1]  # a source that was cut still ends as the model expects
        return source

    def _translate(self, bundle: Bundle, source: list[int]) -> list[int]:
        """What `translate --beam 1` writes."""
        search = Translator(bundle, Choices(beam=1), note=lambda message: None).search
        state = search_state(bundle.model, source, self.is_stock)
        with torch.no_grad():
            (found,) = beam_search(state, [[bundle.tokenizer.start_id]], [self.limit], search)
        labels = found[0].tokens
        self.notes.append(LessonNote("own_target"))
        if len(labels) == self.limit:
            self.notes.append(LessonNote("cut_translation", {"kept": self.limit}))
        return list(labels)

    def _shifted(self, text: Text, target: Text, source: list[int], ids: list[int]) -> Example:
        names, read = self.name_text(ids), Tokens(source, self.name_source(source))
        spelled = self._spelled(target)
        return Example(
            self._spelled(text, self.name_source),
            spelled if isinstance(target, str) else spelled.strip(),
            read,
            Tokens(ids[:-1], names[:-1]),
            Tokens(ids[1:], names[1:]),
        )

    def _prose(self, text: Text, target: Text | None) -> Example:
        """A decoder reads the text and then the target, which alone is scored if there is one."""
        prompt, n_prompt = self._encode(text, is_prompt=True)
        answer, n_answer = self._encode(target or "")
        if len(prompt) < n_prompt:  # the made vocabulary ran out within the text
            answer = []
        ids = self._cut("cut_text", prompt + answer, n_prompt + n_answer)
        # A lone token has nothing after it to learn from, so it is taken to end its text.
        end = self.end_id if len(prompt + answer) == 1 else IGNORE
        following = [*prompt, *answer, end][len(ids)]
        labels = [*ids[1:], following]
        if answer and len(prompt) <= len(ids):
            labels[: len(prompt) - 1] = [IGNORE] * (len(prompt) - 1)
        names = self.name_text(ids if following == IGNORE else [*ids, following])
        inputs = Tokens(ids, names[: len(ids)])
        scored = Tokens(labels, [*names[1:], ""][: len(ids)])
        return Example(self._spelled(text), self._target(target), None, inputs, scored)

    def _masked(self, text: Text, target: Text | None) -> Example:
        """An encoder alone guesses the token in each [MASK]. The target has the right ones."""
        tokenizer = self.bundle.tokenizer if self.bundle else None
        name = mask_token(tokenizer) if tokenizer else MASK
        marked = text.replace(MASK, name) if isinstance(text, str) else text
        (whole, total), answer = self._encode(marked, is_prompt=True), self._encode(target or "")[0]
        special = tokenizer.special_ids if tokenizer else {}
        mask = (special if tokenizer else self.words.ids).get(name)
        n_masks = marked.count(name) if isinstance(marked, str) else whole.count(mask)  # type: ignore[arg-type]
        if tokenizer and mask is None and n_masks:
            raise UserError(
                "This tokenizer has no mask token. Give a --text without {mask}.", mask=MASK
            )
        ids, frame = self._cut("cut_text", whole, total), {*special.values()} - {mask}
        if whole[-1] in frame:
            ids[-1] = whole[-1]  # a text that was cut still ends as the model expects
        masks = tuple(place for place, token in enumerate(ids) if token == mask)
        if len(masks) < n_masks:
            raise UserError(
                f"Only the text's first {len(ids)} tokens can be shown, and a {MASK} lies beyond "
                "them. Give a shorter --text."
            )
        if target is not None and len(answer) != len(masks):
            raise UserError(
                f"--target needs one token for each {MASK}. The text has {len(masks)}, and the "
                f"target has {len(answer)}: {' '.join(self.name_text(answer))}. Change either."
            )
        labels = Tokens([IGNORE] * len(ids), [""] * len(ids))
        for place, token, word in zip(masks, answer, self.name_text(answer), strict=False):
            labels.ids[place], labels.names[place] = token, word
        if len(masks) != 1:
            self.notes.append(LessonNote("masks" if masks else "no_mask", {"n": len(masks)}))
        last = max((place for place, token in enumerate(ids) if token not in frame), default=0)
        inputs = Tokens(ids, self.name_text(ids))
        texts = self._spelled(text), self._target(target)
        return Example(*texts, None, inputs, labels, masks, masks[0] if masks else last)

    def _encode(self, text: Text, is_prompt: bool = False) -> tuple[list[int], int]:
        """The ids, and how many there would be if a made vocabulary had room for every word."""
        if not isinstance(text, str):
            return [*text], len(text)
        if not self.bundle:
            return self.words.encode(text)
        tokenizer = self.bundle.tokenizer
        ids = tokenizer.encode_prompt(text) if is_prompt else tokenizer.encode(text)
        return ids, len(ids)

    def _spelled(self, text: Text, namer: Namer | None = None) -> str:
        if isinstance(text, str):
            return text
        if self.bundle:
            return self.bundle.tokenizer.decode(text)
        return " ".join((namer or self.name_text)(text))

    def _target(self, target: Text | None) -> str | None:
        return None if target is None else self._spelled(target)

    def _checked(self, option: str, text: Any, is_source: bool = False) -> Text:
        if isinstance(text, str):
            _require_text(option, text)
            return text
        ids = text.tolist() if hasattr(text, "tolist") else text  # an array or a tensor
        if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):
            ids = ids[0]  # a batch of one
        if not (isinstance(ids, Sequence) and ids and all(isinstance(x, Integral) for x in ids)):
            raise UserError("{option} takes one text, or a list of ids.", option=option)
        size = (is_source and self.config.source_vocab_size) or self.config.vocab_size
        if outside := [x for x in ids if not 0 <= x < size]:
            raise UserError(
                "There is no token {id}: this model's ids run from 0 to {last:,}.",
                id=outside[0],
                last=size - 1,
            )
        return [*map(int, ids)]

    def _cut(self, note: str, ids: list[int], total: int | None = None) -> list[int]:
        kept, total = ids[: self.limit], total or len(ids)
        if len(kept) < total:
            self.notes.append(LessonNote(note, {"kept": len(kept), "total": total}))
        return kept


def search_state(model: Transformer, source: list[int], is_stock: bool) -> State:
    """One row for a beam search. A changed model may be wrong with a cache, so it gets none."""
    return (EagerState if is_stock else WholeRows)(model, 1, [source])


def as_batch(example: Example) -> Batch:
    ids, labels = torch.tensor([example.inputs.ids]), torch.tensor([example.labels.ids])
    return Batch(ids, labels, torch.tensor([example.source.ids]) if example.source else None)


def _require_text(option: str, text: str) -> None:
    if not text.strip():
        raise UserError(
            "{option} is empty. Give it at least one word, or leave it out.", option=option
        )
    require_unicode(text)
