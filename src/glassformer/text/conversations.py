"""Files of records -> conversations or preference records, and an account of all the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.fields import (
    Fields,
    LeftOut,
    Malformed,
    Unread,
    is_empty,
    is_off,
    is_on,
    without_nulls,
)
from glassformer.text.messages import Conversation, Place, Preference, Record, sides_of
from glassformer.text.parts import Part
from glassformer.text.plain_records import read_plain
from glassformer.text.record_reading import read_record, reading
from glassformer.text.records import has_text, text_size
from glassformer.text.shapes import Shape, fields_in, shape_of

Dialogues = list[Conversation] | list[Preference]

_MAX_ASIDE = 200  # characters in an id, a link or a title
_MAX_NAMES = 20  # of unread fields, since a file may give every record names of its own


def read_conversations(parts: Sequence[Part], account: Account) -> Dialogues:
    """The conversations or the preference records, whichever hold more of the text."""
    reader = _Reader(account)
    for part in parts:
        reader.read(part)
    reader.report_unread()
    name = parts[0].name
    if len(parts) > 1:
        name = Phrase("{name} with the files beside it", name=name)
    return reader.larger_kind(name)


def records_of(part: Part, account: Account) -> Iterator[Any]:
    if part.open().form != "Parquet":
        return part.read(account)
    return ({name: without_nulls(x) for name, x in row.items()} for row in part.read(account))


def as_documents(records: Iterable[Any]) -> Iterator[Any]:
    """XTuner's records of running text become {"text": ...}. Any other stays as it is."""
    for record in records:
        fields = fields_in(record)
        unread: Unread = []
        try:
            found = shape_of(fields) == "messages" and read_record(fields, "messages", "", unread)
        except (Malformed, LeftOut):
            found = False
        if isinstance(found, str):
            beside = {"text (2)": fields.take("text"), "messages": [value for _, value in unread]}
            yield beside | fields.rest | {"text": found}
        else:
            yield record


class _Reader:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._found: list[Record] = []
        self._unread: Counter[str] = Counter()  # fields with text
        self._unread_numbers: dict[str, None] = {}
        self._other_sizes: list[int] = []  # of the records of any other kind

    def read(self, part: Part) -> None:
        labels: list[Any] = []
        waiting: list[tuple[Record, Any, Unread]] = []  # each with its label
        guess = _Guess()
        for number, record in enumerate(records_of(part, self._account), 1):
            fields, place = fields_in(record), Place(number, part.name)
            if plain := read_plain(fields, place):
                waiting.append((plain, None, _left_over(plain, fields, [])))
                continue
            if not (shape := shape_of(fields)):
                if size := text_size(record):
                    self._other_sizes.append(size)
                continue
            if not is_empty(label := fields.take("label")):
                labels.append(label)
            unread: Unread = []
            if found := self._one(fields, shape, place, unread):
                waiting.append((found, label, _left_over(found, fields, unread)))
                if shape == "question":
                    guess.add(found, fields)
        guess.check(part.name)
        # A false label always means a bad answer. Among other labels, 0 is only a class.
        are_verdicts = all(map(_is_verdict, labels))
        for found, label, unread in waiting:
            if is_off(label) if are_verdicts else str(label).strip().lower() == "false":
                self._account.leave_out(Phrase("records whose 'label' is false or 0"))
                continue
            self._found.append(found)
            self._count(unread if are_verdicts else [*unread, (Phrase("the field 'label'"), label)])

    def _one(self, fields: Fields, shape: Shape, place: Place, unread: Unread) -> Record | None:
        found = None
        with reading(place, self._account):
            found = read_record(fields, shape, place, unread)
        if isinstance(found, str):
            self._other_sizes.append(len(found))
            return None
        return found

    def _count(self, unread: Unread) -> None:
        for name, value in unread:
            if has_text(value):
                self._unread[name] += 1
            elif isinstance(value, int | float):
                self._unread_numbers[name] = None

    def report_unread(self) -> None:
        for rank, (name, count) in enumerate(self._unread.most_common()):
            self._account.leave_out(name if rank < _MAX_NAMES else Phrase("further fields"), count)
        if names := list(self._unread_numbers)[:_MAX_NAMES]:
            self._account.note(
                Phrase("Numbers and flags that are not used: {names}.", names=Joined(", ", names))
            )

    def larger_kind(self, name: str) -> Dialogues:
        conversations = [found for found in self._found if isinstance(found, Conversation)]
        preferences = [found for found in self._found if isinstance(found, Preference)]
        if not (self._other_sizes or (conversations and preferences)):
            return preferences or conversations
        kinds: dict[str, Dialogues] = {
            Phrase("conversations"): conversations,
            Phrase("preference records"): preferences,
        }
        sizes = Counter({kind: _size(found) for kind, found in kinds.items()})
        counts = Counter({kind: len(found) for kind, found in kinds.items()})
        kept = max(sizes, key=sizes.__getitem__)
        others = Phrase("records of other kinds")
        sizes[others], counts[others] = sum(self._other_sizes), len(self._other_sizes)
        if 2 * sizes[kept] < sizes.total() or 2 * counts[kept] < counts.total():
            mixture = (Phrase("{kind}: {n:,}", kind=kind, n=n) for kind, n in (+counts).items())
            raise UserError(
                "{name} is a mixture ({mixture}), and training takes one kind at a time. Give "
                "each kind a file of its own, or choose a --field of text.",
                name=name,
                mixture=Joined(", ", mixture),
            )
        for kind in sorted(counts.keys() - {kept}):
            self._account.leave_out(
                Phrase("{kind} among the {kept}", kind=kind, kept=kept), counts[kind]
            )
        return kinds[kept]


class _Guess:
    """Refuses to read only a "question" and an "answer" where other fields hold more text."""

    def __init__(self) -> None:
        self._n_read = 0
        self._unread: Counter[str] = Counter()

    def add(self, found: Record, fields: Fields) -> None:
        self._n_read += sum(len(x["content"]) for side in sides_of(found) for x in side.messages)
        for name, value in fields.rest.items():
            if (size := text_size(value)) > _MAX_ASIDE:
                self._unread[name] += size

    def check(self, name: str) -> None:
        if self._unread.total() > self._n_read:
            raise UserError(
                "{name} has questions and answers, but more of its text is in {field!r:.40}. "
                "Rename that to 'context' to have it read with each question, or choose: --field "
                "NAME, or --pairs FILE --columns A,B.",
                name=name,
                field=self._unread.most_common(1)[0][0],
            )


def _is_verdict(label: Any) -> bool:
    return is_on(label) or str(label).strip().lower() in ("0", "0.0", "false", "no")


def _size(found: Iterable[Record]) -> int:
    return sum(text_size(side.messages) for each in found for side in sides_of(each))


def _left_over(found: Record, fields: Fields, unread: Unread) -> Unread:
    """All that was not read. Only the kind of each value is kept, since one may be large."""
    if fields.rest:  # many files repeat the first message in a field of its own
        said = [message["content"] for side in sides_of(found) for message in side.messages]
        unread += [(name, value) for name, value in fields.unread("records") if value not in said]
    return unread and [(name, _stand_in(value)) for name, value in unread]


def _stand_in(value: Any) -> Any:
    if has_text(value):
        return None if is_empty(value) else "text"
    return value if isinstance(value, int | float) else None
