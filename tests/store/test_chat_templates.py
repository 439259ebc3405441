from dataclasses import replace
from itertools import groupby

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from twins import small_tokenizer

from glassformer import UserError
from glassformer.text import templates
from glassformer.text.bpe import END
from glassformer.text.chat import encode_chat, encode_conversation, for_chat, render_chat
from glassformer.text.messages import Conversation

TURNS = """
{%- for m in messages %}
    {%- if m.role == 'tool' %}{% continue %}{% endif %}
<|open|>{{ m.role }}
{{ m.content.split('</think>')[-1] | trim }}<|close|>
{% endfor %}
{% if add_generation_prompt %}<|open|>assistant
{% endif %}
"""
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %} "
    "{% generation %}{{ m.content }} {{ eos_token }}{% endgeneration %}"
    "{% else %}{{ bos_token }}[INST] {{ m.content | tojson }} [/INST]{% endif %}{% endfor %}"
)


def conversation(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


def with_template(template):
    tokenizer = small_tokenizer()
    tokenizer.backend.add_special_tokens(["<|open|>", "<|close|>"])
    return replace(tokenizer, chat_template=template)


def scored_texts(tokenizer, messages):
    runs = groupby(
        zip(*encode_conversation(tokenizer, Conversation(messages))[:2], strict=True),
        lambda x: x[1],
    )
    answers = [[index for index, _ in run] for scored, run in runs if scored]
    return [tokenizer.backend.decode(ids, skip_special_tokens=False) for ids in answers]


@pytest.mark.parametrize("template", [None, TURNS, BRACKETS])
def test_text_and_ids_are_those_of_transformers(template):
    tokenizer, messages = for_chat(with_template(template)), conversation("<a> 月", " 光\n", "b")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend,
        bos_token=END,
        eos_token=END,
        chat_template=tokenizer.chat_template,
    )
    apply = theirs.apply_chat_template
    assert render_chat(tokenizer, messages, False) == apply(messages, tokenize=False)
    assert encode_chat(tokenizer, messages) == apply(messages, add_generation_prompt=True).input_ids
    assert encode_conversation(tokenizer, Conversation(messages)).ids == apply(messages).input_ids


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (None, [f"明月 yes{END}", f"<think>hm</think>No.{END}"]),
        (TURNS, ["明月 yes<|close|>", "No.<|close|>"]),
        (BRACKETS, [f" 明月 yes {END}", f" <think>hm</think>No. {END}"]),
    ],
)
def test_the_answers_and_their_closing_tokens_are_scored(template, answers):
    messages = conversation("明月 yes", "明月 yes", "Why?", "<think>hm</think>No.")
    assert scored_texts(with_template(template), messages) == answers


FRAGMENTS = st.sampled_from([END, "<|close|>", "<|", "|>", "月", "🙂", " ", "\n", "a", "{{ 1 }}"])
TEXTS = st.lists(FRAGMENTS, max_size=6).map("".join)


@given(question=TEXTS, answer=TEXTS)
def test_special_names_in_messages_stay_text(question, answer):
    tokenizer, messages = with_template(TURNS), conversation(question, answer)
    ids, scored = encode_conversation(tokenizer, Conversation(messages))[:2]
    assert tokenizer.decode(ids) == f"user\n{question.strip()}\nassistant\n{answer.strip()}\n"
    assert sum(index in tokenizer.special_ids.values() for index in ids) == 4
    learned = [index for index, keep in zip(ids, scored, strict=True) if keep]
    assert tokenizer.decode(learned) == answer.strip()
    assert learned[-1] == tokenizer.special_ids["<|close|>"]


def test_the_token_that_closes_an_answer_becomes_an_end():
    tokenizer = with_template(TURNS)
    assert for_chat(tokenizer).end_ids == (tokenizer.end_id, tokenizer.special_ids["<|close|>"])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('FOLDER') }}", "unsafe"),
        ("{{ ('' | attr('format'))('').__class__.__mro__[1] }}", "unsafe"),
        ("{% include 'FOLDER' %}", "loader"),
        ("{{ messages.clear() }}", "unsafe"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
        ("{{ 9 ** (9 ** 99) }}", "seconds|memory"),
        ("{{ messages[0].content.ljust(10 ** 14) }}", "memory"),
        ("{{ messages[0].content * 2000000 }}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "Expected"),
    ],
)
def test_a_hostile_template_is_an_error_and_runs_nothing(template, cause, tmp_path, monkeypatch):
    if "seconds" in cause:
        monkeypatch.setattr(templates, "MAX_SECONDS", 0.2)
    tokenizer = with_template(template.replace("FOLDER", str(tmp_path / "made")))
    with pytest.raises(UserError, match=f"chat template.*({cause})"):
        render_chat(tokenizer, conversation("a"))
    assert not list(tmp_path.iterdir())
    monkeypatch.undo()
    assert render_chat(with_template(None), conversation("a")) == "User:\na\nAssistant:\n"
