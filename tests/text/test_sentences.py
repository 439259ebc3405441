import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassformer.text.sentences import join_parts, split_sentences, split_to_fit
from glassformer.text.source_lengths import SourceLengths
from glassformer.training.source_lengths import measure_sources

# A bar stands between two sentences.
SPACED = [
    "Ein Hund rennt.|Eine Frau singt!|Wer kommt?",
    "Am 3. Mai kam Dr. Müller an.|Er blieb bis zum 14. Juni.",
    "Berlin, 3. Mai 1990.|Regen am 3. 5. und am 4.5. Mittags nicht.",
    "Im 19. Jahrhundert gab es z. B. Pferde, d.h. Tiere bzw. Kutschen.|Das ist wahr.",
    "Die Station liegt in der 96. Straße.|Nr. 8 ist in Führung.",
    "Er kam 1990.|Peter trägt die Nummer 10.|Frauen laufen.",
    "J. A. Tolkien met Mr. Smith in the U.S. Army.|It cost $3.50.|He left at 5 p.m. on Monday.",
    "He was 25.|Mary lives in the U.S.|She said no.|See No. 5.|I can't.|Tom can.",
    '"Stop!" he said.|"Why?"|She left.',
    "Ein Schild, auf dem „Stop!“ steht.|Er sagte: „Komm.“|»Nein.«|Sie kam.",
    "a dog runs .|a woman sings .|who comes ?",
    'a dog runs.|mr. smith sings, e.g. this song.|"stop!" he said.|am 3. mai kam er.',
    "We left Calif. at noon, in the morning.|then it rained, approx. an inch.",
    "Il est là.|« Viens ! » dit-il.|M. Dupont arrive.",
    "Он пришёл в 1990 г. в Москву.|А. С. Пушкин писал.",
    "यह घर है।|वह आया।",
    "비가 온다.|집에 가.|좋다.",
    "Well... maybe . . . not.|So do I.|We go.",
    "1. Open example.com now.|2. Close it.",
    "Hola.|¿Qué tal?|El Sr. García vino.",
]
UNSPACED = [
    "我来了。|你好吗？|他说：“走吧！”|“好。”",
    "你好吗?|它长3.5米.|好!",
    "彼は「行こう。」と言った。|円周率は３．１４だ．|雨だ。",
]


@pytest.mark.parametrize("marked", SPACED + UNSPACED)
def test_sentences_end_where_a_reader_ends_them(marked):
    text = marked.replace("|", " " if marked in SPACED else "")
    assert split_sentences(text) == marked.split("|")


def test_sentences_are_grouped_evenly():
    assert split_sentences("Go. Run. Sit. Eat.", 3) == ["Go. Run.", "Sit. Eat."]
    assert split_sentences("Go.  Run.", 2) == ["Go.  Run."]


def test_chinese_is_joined_with_no_spaces():
    assert join_parts(["他说：“走！”", "好。", "“Go!”", "Yes."]) == "他说：“走！”好。“Go!” Yes."


@given(
    st.text('aB3 .,!。．好"»”と', max_size=200),
    st.integers(1, 3),
    st.integers(1, 30),
    st.booleans(),
)
def test_splitting_loses_no_character(text, size, limit, anywhere):
    parts = [
        part
        for sentence in split_sentences(text, size)
        for part in split_to_fit(sentence, lambda part: len(part) <= limit, anywhere)
    ]
    assert all(parts) and (not anywhere or all(len(part) <= limit for part in parts))
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")


def test_a_few_long_sources_do_not_make_a_model_of_paragraphs():
    one, three = "A cat sat.", "A cat sat. It ate. It left."
    assert measure_sources([(one, one)] * 98 + [(three, one)] * 2, 9) == SourceLengths(1, 9)
    assert measure_sources([(one, one), (three, three)], 9) == SourceLengths(3, 9)
    assert measure_sources([(one, one), (three, one)], 9) == SourceLengths(3, 9, divisible=False)
