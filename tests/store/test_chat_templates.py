import json
from itertools import groupby
from pathlib import Path

import pytest
import transformers
from chat_templates import (
    CHANNELS,
    FORGETTING,
    MOVING,
    PLAIN,
    REWRITING,
    conversation,
    with_template,
)
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st
from strategies import random_model

from glassformer import UserError, export, load
from glassformer.config.model import ModelConfig
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text import templates
from glassformer.text.bpe import END
from glassformer.text.chat import (
    encode_chat,
    for_chat,
    for_training,
    render_chat,
    without_preamble,
)
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.messages import Conversation, Place

CASES = Path(__file__).parents[1] / "cases"
THINKING = (
    (CASES / "thinking.jinja")
    .read_text(encoding="utf-8")
    .replace("im_start", "open")
    .replace("im_end", "close")
)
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


def encode_conversation(tokenizer, one):
    return next(encode_conversations(tokenizer, [one]))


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
    apply = in_transformers(tokenizer).apply_chat_template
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


TOOLS = {"tools": [{"type": "function", "function": {"name": "look", "description": "Finds it"}}]}
SYSTEM = {"role": "system", "content": "Be brief."}


def calling(arguments, *names, **more):
    calls = [
        {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name in names or ["look"]
    ]
    return {"role": "assistant", "tool_calls": calls, **more}


def with_call(call):
    result = {"role": "tool", "content": "green", "tool_call_id": "123456789"}
    question, answer = conversation("A pear?", "It is green.")
    return [question, call, result, answer]


def reasoned(*contents):
    return [
        message | {"reasoning_content": f"hm {turn}"} if turn % 2 else message
        for turn, message in enumerate(conversation(*contents))
    ]


def encode(template, messages, variables=None, unscored=()):
    """With a check that the ids, the flags and the parts all tell the same story."""
    tokenizer = with_template(template)
    encoded = encode_conversation(
        tokenizer, Conversation(messages, variables or {}, frozenset(unscored))
    )
    learned = [index for index, keep in zip(encoded.ids, encoded.scored, strict=True) if keep]
    assert tokenizer.backend.decode(encoded.ids, skip_special_tokens=False) == encoded.text
    spelled = tokenizer.backend.decode(learned, skip_special_tokens=False)
    assert spelled.replace(" ", "") == "".join(encoded.answers).replace(" ", "")
    return encoded


def in_transformers(tokenizer):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend,
        bos_token=END,
        eos_token=END,
        chat_template=tokenizer.chat_template,
    )


@pytest.mark.parametrize("template", [None, REWRITING, MOVING, CHANNELS, PLAIN, THINKING])
def test_a_whole_conversation_is_rendered_as_in_transformers(template):
    tokenizer = for_chat(with_template(template))
    messages = [SYSTEM, *with_call(calling({"x": "梨"}, content="")), *reasoned("A pear?", "Yes")]
    encoded = encode(template, messages, TOOLS)
    apply = in_transformers(tokenizer).apply_chat_template
    assert encoded.text == apply(messages, tokenize=False, **TOOLS)
    assert encoded.ids == apply(messages, **TOOLS).input_ids


EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "answers", "dropped"),
    [
        (None, [f"<think>\nhm 1\n</think>\nb{END}", f"<think>\nhm 3\n</think>\nd{END}"], {}),
        (REWRITING, ["b<|close|>", "<think>\nhm 3\n</think>\n\nd<|close|>"], {"reasoning": 1}),
        (FORGETTING, [f"b{END}", f"d{END}"], {"reasoning": 2}),
        (MOVING, [f"b{END}", f"d{END}"], {"reasoning": 2, "system messages": 1}),
        (THINKING, ["(thinks: hm 1) b<|close|>", "(thinks: hm 3) d<|close|>"], {}),
        (
            CHANNELS,
            [
                " thinks<|args|>hm 1<|close|><|open|>assistant says<|args|>b<|close|>",
                f" thinks<|args|>hm 3<|close|><|open|>assistant says<|args|>d{END}",
            ],
            {},
        ),
    ],
)
def test_reasoning_is_scored_or_counted(template, answers, dropped):
    encoded = encode(template, [SYSTEM, *reasoned("a", "b", "c", "d")])
    assert (encoded.answers, encoded.dropped) == (answers, dropped)


def test_a_thought_inside_the_content_is_scored_or_counted():
    messages = conversation("a", "<think>x</think>b", "c", "<think>y</think>d")
    encoded = encode(REWRITING, messages)
    assert encoded.answers == ["b<|close|>", "<think>\ny\n</think>\n\nd<|close|>"]
    assert encoded.dropped == {"reasoning": 1}
    assert not encode(FORGETTING, conversation("a", EMPTY_THOUGHT + "b")).dropped


def test_an_empty_thought_is_scored_unless_the_prompt_supplies_it():
    messages = conversation("a", "b")
    assert encode(REWRITING, messages).answers == [EMPTY_THOUGHT + "b<|close|>"]
    assert encode(REWRITING, messages, {"enable_thinking": False}).answers == ["b<|close|>"]


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize("arguments", [{"x": "梨"}, '{"x": "梨"}'])
@pytest.mark.parametrize(
    ("template", "call", "dropped"),
    [
        (None, f'<tool_call>{{"name": "look", "arguments": {{"x": "梨"}}}}</tool_call>{END}', {}),
        (REWRITING, '<use>look{"x": "梨"}</use><|close|>', {}),
        (FORGETTING, f'<|call|>look<|args|>{{"x": "梨"}}{END}', {"lists of tools": 1}),
        (MOVING, f'[CALL]{{"name": "look", "arguments": {{"x": "梨"}}}}123456789{END}', {}),
        (CHANNELS, ' to look<|args|>{"x": "梨"}<|call|>', {"lists of tools": 1}),
        (THINKING, "(calls: look)<|close|>", {"lists of tools": 1, "arguments of tool calls": 1}),
    ],
)
def test_a_call_in_any_form_is_scored_and_its_result_is_not(
    template, call, dropped, arguments, content
):
    encoded = encode(template, with_call(calling(arguments, **content)), TOOLS)
    first, second = encoded.answers
    assert (first, encoded.dropped) == (call, dropped)
    assert (
        second.removeprefix(EMPTY_THOUGHT).removeprefix(" says<|args|>").startswith("It is green.")
    )


# This one takes a call with no id, but not an id that its result lacks.
MATCHING = (
    MOVING.replace("call.id | length != 9", "false")
    .replace(
        "[RESULT]",
        "{{ raise_exception('?') if loop.previtem.tool_calls[0].id != m.tool_call_id }}[RESULT]",
    )
    .replace("tojson + call.id", "tojson ~ call.id")
)


@pytest.mark.parametrize("template", [MOVING, MATCHING])
def test_calls_get_ids_that_the_template_accepts(template):
    record = json.loads(
        (CASES / "tool_calls_empty.jsonl").read_text(encoding="utf-8").splitlines()[0]
    )
    encoded = encode(template, record["messages"])
    new_id = encoded.answers[0].removesuffix(END)[-9:]
    assert f"[RESULT]green {new_id}[/RESULT]" in encoded.text


def test_a_call_that_cannot_be_written_is_not_learned_as_an_empty_answer():
    encoded = encode(PLAIN, with_call(calling({"x": 1})), TOOLS)
    assert encoded.answers == ["It is green.<|close|>"]
    assert encoded.dropped == {"tool calls": 1, "lists of tools": 1}
    only_thought = [*conversation("a"), {"role": "assistant", "reasoning_content": "hm"}]
    assert not any(encode(PLAIN, only_thought).scored)


@pytest.mark.parametrize(
    ("template", "dropped"),
    [
        (REWRITING, {}),
        (FORGETTING, {"text beside tool calls": 1}),
        (CHANNELS, {"text beside tool calls": 1, "tool calls": 1}),
    ],
)
def test_what_is_lost_of_a_turn_with_text_and_two_calls_is_counted(template, dropped):
    encoded = encode(template, with_call(calling({}, "look", "weigh", content="One moment.")))
    assert encoded.dropped == dropped
    assert "look" in encoded.answers[0]
    assert ("weigh" in encoded.answers[0]) == ("tool calls" not in dropped)


def test_text_that_follows_the_result_of_its_own_call_is_scored_apart():
    template = (
        "{% for m in messages if m.role != 'tool' %}<|open|>{{ m.role }}:"
        "{% if m.tool_calls %}{{ m.thinking }}({{ m.tool_calls[0].function | tojson }})<|call|>"
        "{% for result in messages if result.role == 'tool' %}{{ result.content }};{% endfor %}"
        "{% endif %}{{ m.content }}<|close|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
    )
    call = calling({}, content="Found.", thinking="hm", tool_plan="Look it up.")
    encoded = encode(template, with_call(call)[:3])
    assert encoded.answers == ['hm({"name": "look", "arguments": {}})<|call|>', "Found.<|close|>"]
    assert encoded.dropped == {"reasoning": 1}


def test_a_variable_is_written_or_counted():
    variables = {"documents": [{"text": "Pears"}], "date": "May"}
    encoded = encode("{{ date }}" + PLAIN, conversation("a", "b"), variables)
    assert encoded.text.startswith("May") and encoded.dropped == {"documents": 1}


def test_marks_that_sway_the_template_change_nothing():
    repeated = encode(MOVING, conversation(*"oooktook" * 30), TOOLS)
    assert repeated.text.count("[TOOLS]") == 90
    assert repeated.answers == [letter + END for letter in "okok" * 30]
    result = encode(REWRITING, reasoned("a", "b", "<result>c</result>", "d"))
    assert all("hm" in answer for answer in result.answers) and not result.dropped


KINDS = st.sampled_from(["user", "answer", "unscored", "reasoned", "call", "spoken call"])


@pytest.mark.parametrize("template", [None, REWRITING, FORGETTING, MOVING, CHANNELS, PLAIN])
@given(kinds=st.lists(KINDS, min_size=1, max_size=8), padding=TEXTS)
def test_each_text_is_scored_read_or_counted(template, kinds, padding):
    messages, unscored, learned, read = [SYSTEM], [], [], ["Be brief."]

    def word(among):
        among.append(f"w{len(learned) + len(read)}w")
        return among[-1] + padding

    for kind in ["user", *kinds]:
        if kind == "unscored":
            unscored.append(len(messages))
        if "call" in kind:
            content = word(learned) if kind == "spoken call" else None
            messages.append(calling({"x": word(learned)}, content=content))
            messages.append({"role": "tool", "content": word(read), "tool_call_id": "123456789"})
        else:
            role = "user" if kind == "user" else "assistant"
            among = read if kind in ("user", "unscored") else learned
            thought = {"reasoning_content": word(learned)} if kind == "reasoned" else {}
            messages.append({"role": role, "content": word(among), **thought})
    encoded = encode(template, messages, unscored=unscored)
    scored = "".join(encoded.answers)
    assert all(text in scored for text in learned if text in encoded.text)
    assert not any(text in scored for text in read)
    assert encoded.dropped.total() == sum(text not in encoded.text for text in learned + read)


@pytest.mark.parametrize("template", [REWRITING, REWRITING.replace("tojson", "tojson(True)")])
def test_special_names_stay_text_in_tools_calls_and_thoughts(template):
    tokenizer = with_template(template)

    def n_closers(name):
        call = calling({name: [name]}, name, reasoning_content=name)
        tools = {"tools": [{"description": name}]}
        encoded = encode(template, with_call(call), tools)
        assert encoded.text.count(name) >= 5
        return encoded.ids.count(tokenizer.special_ids["<|close|>"])

    assert n_closers("<|close|>") == n_closers("harmless") == 5


def test_a_refusal_says_which_conversation_it_was():
    conversations = [Conversation(conversation("a", "b"))] * 70
    conversations[67] = Conversation([*conversation("a", "b"), SYSTEM], place=Place(68, "chats"))
    with pytest.raises(UserError, match=r"^Record 68 of chats: .*comes first"):
        list(encode_conversations(with_template(MOVING), conversations))


def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(monkeypatch):
    tokenizer, sizes, ask = with_template(REWRITING), [], templates._ask
    short, long = (Conversation(reasoned(*"ab" * n)) for n in (20, 200))
    encode_conversation(tokenizer, short)
    monkeypatch.setattr(templates, "_ask", lambda line: sizes.append(len(line)) or ask(line))
    encode_conversation(tokenizer, short)
    encode_conversation(tokenizer, long)
    assert len(sizes) == 2 and sizes[1] < 11 * sizes[0]


@pytest.mark.parametrize("template", [None, REWRITING, FORGETTING, CHANNELS, THINKING, BRACKETS])
@pytest.mark.parametrize("messages", [conversation("a", "the"), reasoned("a", "b", "c", "the")])
def test_a_tuned_model_is_prompted_with_the_tokens_that_it_was_trained_after(template, messages):
    base = with_template(template)
    tuned = for_training(base)
    last_only = Conversation(messages, unscored=frozenset(range(len(messages) - 1)))
    encoded = encode_conversation(tuned, last_only)
    prompt = encode_chat(tuned, messages[:-1])
    assert prompt == encoded.ids[: encoded.scored.index(True)]
    assert encoded.text == encode_conversation(base, last_only).text
    theirs = in_transformers(tuned).apply_chat_template(messages[:-1], add_generation_prompt=True)
    assert theirs.input_ids == prompt
    assert for_training(tuned) == tuned


def test_a_template_is_changed_only_in_fine_tuning_and_only_if_it_must_be():
    assert render_chat(for_chat(with_template(FORGETTING)), conversation("a")).endswith("<think>\n")
    assert for_training(with_template(REWRITING)).chat_template == REWRITING


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (EMPTY_THOUGHT + " b", " b"),
        ("<think></think>\nb", "b"),
        ("<think>\nhm\n</think>\n\nb",) * 2,
        ("<thi",) * 2,
        ("\nb",) * 2,
    ],
)
def test_only_an_empty_thought_is_hidden(written, shown):
    for pieces in (written, [written]):
        assert "".join(without_preamble(with_template(REWRITING), pieces)) == shown


def test_an_empty_thought_that_the_prompt_opened_is_hidden():
    assert "".join(without_preamble(with_template(FORGETTING), "\n</think>\n\nb")) == "b"


NAMES = "{{ [bos_token is defined, eos_token, pad_token, unk_token, image_token, documents] }}"


@pytest.mark.parametrize("as_files", [True, False])
def test_named_tokens_and_the_tool_template_survive_saving_and_export(as_files, tmp_path):
    tokenizer = with_template(None)
    config = ModelConfig(tokenizer.vocab_size, 32, 1, 2, 32, 64)
    export(Bundle(random_model(config), tokenizer), "hf", tmp_path / "base")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend,
        eos_token="<|close|>",
        pad_token="<|pad|>",
        unk_token=END,
        extra_special_tokens={"image_token": "<|args|>"},
        chat_template={"default": NAMES + PLAIN, "tool_use": NAMES + REWRITING},
    )
    theirs.save_pretrained(tmp_path / "base", save_jinja_files=as_files)
    save_folder(load(tmp_path / "base"), tmp_path / "ours")
    export(tmp_path / "ours", "hf", tmp_path / "back")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    messages = conversation("a", "b")
    for variables in ({}, TOOLS):
        expected = theirs.apply_chat_template(messages, tokenize=False, **variables)
        assert expected.startswith("[False, '<|close|>', '<|pad|>'")
        assert exported.apply_chat_template(messages, tokenize=False, **variables) == expected
        for name in ("base", "ours", "back"):
            ours = load(tmp_path / name).tokenizer
            assert encode_conversation(ours, Conversation(messages, variables)).text == expected
    export(tmp_path / "ours", "gguf", tmp_path / "m.gguf")
    field = GGUFReader(tmp_path / "m.gguf").fields["tokenizer.chat_template.tool_use"]
    assert field.contents() == NAMES + REWRITING
