"""Records of every usual shape -> conversations in transformers' form, or a named cause."""

import csv
import json
import os
import random
from contextlib import suppress

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.kinds import read_files, read_pairs_file
from glassformer.text.messages import Conversation, Place, Preference
from glassformer.text.plain_records import read_plain
from glassformer.text.record_reading import read_record
from glassformer.text.shapes import fields_in, shape_of


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Add.\n\n1 + 1"), assistant("2")]
LONG_CHAT = [SYSTEM, user("Hi"), assistant("Hello"), *CHAT]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"default": None}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 1}}
WRITTEN_CALL = {"name": "add", "arguments": '{"a": 1}'}
TWICE_WRITTEN_CALL = {"name": "add", "arguments": json.dumps('{"a": 1}')}
CALLING = assistant("", tool_calls=[{"type": "function", "function": CALL}])
TOOL_CHAT = [CHAT[0], CALLING, {"role": "tool", "content": "2"}, CHAT[1]]


def saved(path, *records):
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return path


def read_paths(*paths):
    account = Account()
    return list(read_files(paths, None, None, account)), dict(account.left_out)


@pytest.fixture
def read(tmp_path):
    return lambda *records: read_paths(saved(tmp_path / "data.jsonl", *records))


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add.", "input": "1 + 1", "output": "2"},
        {"Instruction": "Add.\n\n1 + 1", "Input": "", "Output": 2},
        {"instruction": "Add.", "context": "1 + 1", "response": "2", "history": [], "system": ""},
        {"instruction": "Add.", "question": "1 + 1", "answer": "2"},
        {"question": "Add.", "context": "1 + 1", "answer": 2},
        {"query": "Add.\n\n1 + 1", "response": "2"},
        {"prompt": "Add.\n\n1 + 1", "completion": "2", "label": True},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": CHAT, "prompt": CHAT[0]["content"], "tools": "[]", "id": 7},
        {"messages": CHAT[:1], "response": "2"},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": [x | {"tool_calls": None, "name": None} for x in CHAT], "tools": None},
        {"messages": [CHAT[0], {"role": "Assistant", "content": [{"type": "text", "text": "2"}]}]},
        {"conversations": shared(("human", "Add.\n\n1 + 1"), ("gpt", "2")), "kto_tag": True},
        {"conversation": [{"system": "", "input": "Add.\n\n1 + 1", "output": "2"}]},
    ],
)
def test_each_kind_of_record_gives_the_same_messages(tmp_path, record):
    expected = Conversation(CHAT)
    assert read_paths(saved(tmp_path / "one.json", record)) == ([expected], {})
    assert read_paths(saved(tmp_path / "list.json", [record] * 2)) == ([expected] * 2, {})
    saved(tmp_path / "lines.jsonl", record, record)
    assert read_paths(tmp_path) == ([expected] * 5, {})


@pytest.mark.parametrize(
    "record",
    [
        LONG_CHAT,
        {"messages": [{"role": "developer", "content": "Be brief."}, *LONG_CHAT[1:]]},
        {"system": "Be brief.", "messages": LONG_CHAT[1:]},
        {"system": "Be brief.", "messages": LONG_CHAT},
        {
            "system": "Be brief.",
            "history": [["Hi", "Hello"]],
            "instruction": "Add.",
            "input": "1 + 1",
            "output": "2",
        },
        {
            "conversation": [
                {"system": "Be brief.", "input": "Hi", "output": "Hello"},
                {"input": "Add.\n\n1 + 1", "output": "2"},
            ]
        },
    ],
)
def test_the_system_message_and_earlier_turns_are_kept(read, record):
    assert read(record, record) == ([Conversation(LONG_CHAT)] * 2, {})


def with_call(message, result="tool"):
    return [CHAT[0], message, {"role": result, "content": "2"}, CHAT[1]]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TOOL_CHAT, "tools": TOOLS, "parallel_tool_calls": False},
        {
            "messages": with_call(assistant(None, tool_calls=[{"function": WRITTEN_CALL}])),
            "tools": [{"type": "function", "function": FUNCTION | {"description": None}}],
        },
        {
            "messages": with_call(assistant(None, function_call=TWICE_WRITTEN_CALL)),
            "tools": TOOLS,
        },
        {
            "messages": with_call(assistant(None, function_call=WRITTEN_CALL), "function"),
            "functions": [FUNCTION],
        },
        {
            "messages": with_call(assistant([{"type": "tool_call", "value": json.dumps(CALL)}])),
            "tools": json.dumps(TOOLS),
        },
        *(
            {
                "conversations": shared(
                    ("human", CHAT[0]["content"]),
                    ("function_call", form.format(json.dumps(CALL))),
                    ("observation", "2"),
                    ("gpt", "2"),
                ),
                "tools": json.dumps([FUNCTION]),
            }
            for form in ("{}", "[{}]", "<tool_call>\n{}\n</tool_call>")
        ),
    ],
)
def test_tools_calls_and_results_take_the_form_that_templates_read(read, record):
    assert read(record) == ([Conversation(TOOL_CHAT, {"tools": TOOLS})], {})


def test_thoughts_and_variables_reach_the_template(read):
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "2"}]
    variables = {"documents": [{"title": "Sums", "text": "1 + 1 = 2"}]}
    record = variables | {"chat_template_kwargs": {"enable_thinking": True}}
    answers = [assistant(parts), assistant("2", reasoning="Hm.")]
    expected = Conversation(
        [CHAT[0], assistant("2", reasoning_content="Hm.")], variables | {"enable_thinking": True}
    )
    assert read(*(record | {"messages": [CHAT[0], x]} for x in answers)) == ([expected] * 2, {})


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"train": False}, {"masked": True}],
)
def test_a_turn_that_is_switched_off_is_read_and_not_scored(read, flag):
    messages = [user("Hi"), assistant("Go away", **flag), *CHAT]
    expected = Conversation([user("Hi"), assistant("Go away"), *CHAT], unscored=frozenset({1}))
    assert read({"messages": messages}) == ([expected], {})


def test_only_the_completion_is_scored(read):
    (found,), _ = read({"prompt": LONG_CHAT[:-1], "completion": LONG_CHAT[-1:]})
    assert (found.messages, found.answers) == (LONG_CHAT, [4])


@pytest.mark.parametrize(
    ("name", "labels", "kept"),
    [
        ("label", [True, False, None], "02"),
        ("label", [1, 0, 1], "02"),
        ("label", ["True", "False", "0"], "0"),
        ("label", [1, 0, 2], "012"),
        ("label", ["sums", False, 0], "02"),
        ("kto_tag", [False, True, True], "12"),
        ("weight", [1, 0, 0.5], "02"),
    ],
)
def test_a_bad_answer_is_left_out_but_a_class_is_no_verdict(read, name, labels, kept):
    found, left_out = read(
        *({"prompt": "Say it.", "completion": n, name: x} for n, x in enumerate(labels))
    )
    assert "".join(each.messages[1]["content"] for each in found) == kept
    assert left_out.get(f"records whose {name!r} is false or 0", 0) == 3 - len(kept)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "1 + 1 is", "chosen": " 2", "rejected": " 3"},
        {"chosen": "1 + 1 is 2", "rejected": "1 + 1 is 3"},
        {"instruction": "1 + 1 is", "input": "", "chosen": " 2", "rejected": " 3"},
        {"prompt": [user("1 + 1 is")], "chosen": [assistant(" 2")], "rejected": [assistant(" 3")]},
        {
            "prompt": "1 + 1 is",
            "chosen": [user("1 + 1 is"), assistant(" 2")],
            "rejected": [user("1 + 1 is"), assistant(" 3")],
            "messages": [user("1 + 1 is"), assistant(" 2")],
        },
        {
            "input": {"messages": [user("1 + 1 is")], "tools": []},
            "preferred_output": [assistant(" 2")],
            "non_preferred_output": [assistant(" 3")],
        },
        {"messages": [user("1 + 1 is"), assistant(" 2")], "rejected_response": " 3"},
        {
            "chosen": "\n\nHuman: 1 + 1 is\n\nAssistant:  2",
            "rejected": "\n\nHuman: 1 + 1 is\n\nAssistant:  3",
        },
    ],
)
def test_a_preference_keeps_both_answers(read, record):
    sides = (Conversation([user("1 + 1 is"), assistant(answer)]) for answer in (" 2", " 3"))
    assert read(record) == ([Preference(*sides)], {})


def test_a_preference_scores_only_where_its_sides_differ(read):
    (found,), _ = read({"chosen": LONG_CHAT, "rejected": [*LONG_CHAT[:-1], assistant("3")]})
    assert found.chosen.answers == found.rejected.answers == [4]


def test_a_preference_that_lacks_a_side_is_left_out(read):
    sides = [("2", "3"), ("2", ""), ("2", None), ("", "3")]
    found, left_out = read(*({"prompt": "Add.", "chosen": x, "rejected": y} for x, y in sides))
    assert (len(found), *left_out.values()) == (1, 3)


def test_json_that_is_no_list_of_parts_is_text(read):
    rows = [{"type": "pear", "n": 2}]
    messages = [user({"type": "text", "text": "Hi"}), {"role": "tool", "content": rows}]
    (found,), _ = read({"messages": [*messages, assistant([{"n": 2}])]})
    said = [message["content"] for message in found.messages]
    assert said == ["Hi", '[{"type": "pear", "n": 2}]', '[{"n": 2}]']


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "Add."}, "incomplete: it has a prompt but no answer"),
        ({"prompt": CHAT[:1], "ability": "sums"}, "a prompt but no answer"),
        ({"prompt": "Add.", "completions": ["1", "2"], "labels": [True, False]}, "each step"),
        ({"messages": [{"role": "narrator", "content": "Once"}, *CHAT]}, "unknown role 'narrator'"),
        ({"messages": [{"role": "user", "said": "Add."}, CHAT[1]]}, "has no 'content'"),
        ({"messages": [{"said": "Once"}]}, "is no message"),
        ({"messages": json.dumps(CHAT)[:-9]}, "not valid JSON"),
        ({"conversations": shared(("function_call", "add(1)"))}, "tool call that cannot be read"),
        ({"messages": [user([{"type": "smell"}])]}, "unknown type 'smell'"),
        ({"prompt": "\ud800", "completion": "2"}, "surrogate"),
    ],
)
def test_a_record_that_cannot_be_read_is_named_with_its_cause(read, record, cause):
    with pytest.raises(UserError, match=rf"Record 2 of .*data.jsonl .*{cause}"):
        read({"messages": CHAT}, record)


def test_all_that_is_not_learned_is_counted(read):
    picture = {"type": "image_url", "image_url": {"url": "a.png"}}
    assert read(
        {"messages": [CHAT[0], assistant("2", mood="glad")], "Source": "a book"},
        {"messages": [SYSTEM, *CHAT], "system": "Be long.", "source": "a book"},
        {"messages": [user([picture]), CHAT[1]]},
        {"messages": CHAT, "audios": ["a.wav"]},
        {"messages": CHAT[:1]},
        {"instruction": "Add.", "output": None},
        {"text": "A poem."},
    )[1] == {
        "the field 'source'": 2,
        "the field 'system'": 1,
        "the field 'mood' of messages": 1,
        "records that need images, audio, video or files": 2,
        "conversations with no answer to learn": 2,
        "records of other kinds among the conversations": 1,
    }


def test_a_guess_that_would_drop_more_than_it_keeps_is_a_question(read):
    with pytest.raises(UserError, match=r"mixture \(conversations: 1, records of other kinds: 3\)"):
        read({"messages": CHAT}, *[{"text": "A poem of some length."}] * 3)
    with pytest.raises(UserError, match="more of its text is in 'passage'"):
        read({"question": "Who?", "answer": "Ann", "passage": "Ann went out. " * 20})


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"system": "", "input": "", "output": "Once upon a time"}]},
        {"messages": [{"role": "pretrain", "content": "Once upon a time"}]},
        {"user": "ann", "response": "Once upon a time"},
        {"prompt": "Write a tale of a wolf, a girl and a wood.", "text": "Once upon a time"},
    ],
)
def test_documents_are_text_whatever_their_shape(read, record):
    assert [piece.text for piece in read(record, record)[0]] == ["Once upon a time"] * 2


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_gives_the_conversations_that_json_does(read, tmp_path, suffix):
    other = {"name": "say", "parameters": {"type": "object", "properties": {"b": {"const": 1}}}}
    saying = assistant("", tool_calls=[{"function": {"name": "say", "arguments": {"b": 1}}}])
    records = [
        {"messages": [CHAT[0], CALLING], "tools": None, "label": True},
        {"messages": [CHAT[0], saying], "tools": [other], "label": True},
        {"messages": LONG_CHAT, "tools": None, "label": False},
    ]
    path = tmp_path / f"data{suffix}"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        rows = [[json.dumps(x) if isinstance(x, list) else x for x in y.values()] for y in records]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([records[0], *rows])
    assert read_paths(path) == read(*records)
    assert len(read_pairs_file(path, None, None, Account())) == 2


def test_a_folder_of_several_kinds_says_what_it_skipped_or_asks(tmp_path):
    chats = saved(tmp_path / "chats.jsonl", *[{"messages": CHAT}] * 9)
    for name in ("LICENSE", "README.md"):
        (tmp_path / name).write_text("A few words.", encoding="utf-8")
    found, left_out = read_paths(tmp_path)
    assert (len(found), *left_out.values()) == (9, 2)
    assert "LICENSE, README.md" in str(left_out)

    (tmp_path / "README.md").write_text("Many more words. " * 99, encoding="utf-8")
    found, left_out = read_paths(tmp_path)
    assert found[0].text == "A few words."
    assert "chats.jsonl" in str(left_out)

    (tmp_path / "LICENSE").unlink()
    with pytest.raises(UserError, match="more text of other kinds"):
        read_paths(tmp_path)
    with pytest.raises(UserError, match="one kind at a time"):
        read_paths(chats, tmp_path / "README.md")


@pytest.mark.skipif(not os.path.exists("/dev/fd"), reason="needs pipes that have names")  # noqa: PTH110
@pytest.mark.parametrize("as_pairs", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        (json.dumps({"messages": [SYSTEM, *CHAT]}) + "\n") * 30,
        "system,question,answer\n" + 'Be brief.,"Add.\n\n1 + 1",2\n' * 30,
    ],
    ids=["JSON", "CSV"],
)
def test_a_pipe_is_read_once(as_pairs, text):
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    path = f"/dev/fd/{reading}"
    found = read_pairs_file(path, None, None, Account()) if as_pairs else read_paths(path)[0]
    os.close(reading)
    assert found == [Conversation([SYSTEM, *CHAT])] * 30


def test_pairs_become_conversations_if_even_the_last_record_says_more(tmp_path):
    plain = [{"prompt": "Add.\n\n1 + 1", "completion": "2"}] * 40
    path = saved(tmp_path / "a.jsonl", *plain)
    assert read_pairs_file(path, None, None, Account()).targets == ["2"] * 40
    saved(path, *plain, {"prompt": "Add.", "completion": "3", "label": False})
    assert read_pairs_file(path, None, None, Account()) == [Conversation(CHAT)] * 40


NAMES = """messages conversation role from content value type text tool_calls function name
    arguments tools prompt completion chosen rejected input output history system label weight
    chat_template_kwargs documents question answer"""
WORDS = ["", "user", "assistant", "function_call", "tool", "text", "tool_call", "[{", "[]", "{}"]
values = st.recursive(
    st.sampled_from([None, False, 0, 1.5, *WORDS, CHAT, CHAT[1], CALL]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner)
    ),
    max_leaves=8,
)
changes = st.dictionaries(st.sampled_from(NAMES.split()), values, max_size=3)


@settings(max_examples=80)
@given(in_record=changes, in_message=changes, has_messages=st.booleans())
def test_any_record_gives_text_messages_or_a_user_error(read, in_record, in_message, has_messages):
    base = {"messages": [CHAT[0], CHAT[1] | in_message]} if has_messages else {"prompt": "Add."}
    with suppress(UserError):
        for found in read(base | in_record)[0]:
            for message in getattr(found, "messages", []):
                assert message["role"] in ("system", "user", "assistant", "tool")
                assert isinstance(message["content"], str)


def test_an_end_token_that_is_written_out_is_not_learned_as_letters(read):
    question, mention = CHAT[0]["content"], "It is <|endoftext|> in GPT-2."
    found, left_out = read(
        {"prompt": question, "completion": "2<|endoftext|>"},
        {"messages": [CHAT[0], assistant("2<|im_end|>\n")]},
        {"prompt": question, "completion": "<|endoftext|>"},
        {"prompt": question, "completion": mention},
    )
    assert [x.messages for x in found] == [CHAT, CHAT, [CHAT[0], assistant(mention)]]
    assert sorted(left_out.values()) == [1, 2]


def test_the_quick_way_through_plain_records_gives_what_the_general_one_does():
    dice, place, n_plain = random.Random(0), Place(1, "data"), 0
    odd = ["", " ", "[]", json.dumps(CHAT), "2</s>", "\ud800", 0, 7, None, CHAT, ["a"], "false"]
    names = f"""{NAMES} id Output context response image reasoning_content loss kto_tag dialog
        system_prompt functions completions labels query solution rejected_response"""

    def text():
        return dice.choice(odd if dice.random() < 0.1 else ["Add.", " 加 ", "2\n"])

    def message():
        role = dice.choice(["user", "human", "gpt", "gpt", "assistant", "system", "tool", "Bot"])
        keys = dice.choice(["role", "from"]), dice.choice(["content", "value", "value", "text"])
        return dict(zip(keys, [role, text()], strict=True)) | extra(0.1)

    def extra(chance):
        return {dice.choice(names.split()): text()} if dice.random() < chance else {}

    layouts = "instruction output", "instruction input output", "prompt context completion"
    for _ in range(5000):
        record = {name: text() for name in dice.choice(layouts).split()}
        if dice.random() < 0.5:
            listed = [message() for _ in range(dice.randrange(4))]
            record = {dice.choice(["messages", "conversations"]): listed}
        record |= extra(0.6)
        quick, general, unread = fields_in(record), fields_in(record), []
        if found := read_plain(quick, place):
            assert (shape := shape_of(general)) in ("messages", "instruction"), record
            assert found == read_record(general, shape, place, unread), record
            assert not unread and "label" not in general.rest
            n_plain += 1
        assert quick.rest == general.rest, record
    assert 1000 < n_plain < 4000
