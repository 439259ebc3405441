"""`train --preview` shows what training learns, and accounts for all the rest."""

import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from itertools import count

import pytest
import transformers

from glassformer import UserError, evaluate, load, preview, train
from glassformer.step.batch import IGNORE
from glassformer.store.folder import save_folder
from glassformer.training.batches import ExampleTable
from glassformer.training.events import Note, Planned
from glassformer.training.token_store import TokenStore


def saved(path, records):
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return path


def chat(*said, **more):
    roles = ["user", "assistant"] * len(said)
    return {
        "messages": [{"role": x, "content": y} for x, y in zip(roles, said, strict=False)]
    } | more


def tokenized(out, **arguments):
    """The scored text of each split's rows, and the notes, of a real run."""
    rows, notes = {}, []

    def listen(event):
        if isinstance(event, Note):
            notes.append(event.text)
        elif isinstance(event, Planned):
            for split in ("training", "validation"):
                table = ExampleTable(TokenStore(out / "checkpoint" / "data"), split)
                batch = table.batch((table.widths <= event.recipe.feed.seq).nonzero()[0])
                rows[split] = [row[row != IGNORE].tolist() for row in batch.labels]

    train(**arguments, out=out, steps=2, device="cpu", progress=listen)
    decode = load(out).tokenizer.backend.decode
    return {name: [decode(x, False) for x in split] for name, split in rows.items()}, notes


@pytest.mark.parametrize("start", ["scratch", "translator", "base"])
def test_training_and_eval_learn_and_count_what_the_preview_says(tmp_path, chat_model, cli, start):
    records = [chat(f"Say {n}.", f"It is {n}.", id=f"a{n}") for n in range(200)]
    records[1] = chat("Go on. " * 99, "No.")
    records[2] = chat("Say 2.", "WRONG", label=False)
    path = saved(tmp_path / "chats.jsonl", records)
    arguments = {"pairs": path} if start == "translator" else {"files": path}
    arguments |= {"base": chat_model} if start == "base" else {}
    shown = preview(**arguments, steps=2)
    rows, notes = tokenized(tmp_path / "m", **arguments)
    learned = [*rows["training"], *rows["validation"]]
    assert shown.n_examples == len(learned) == 198
    assert [re.findall(r"\d+", x.text)[0] for x in shown.examples] == list("03456")
    for example in shown.examples:
        assert {example.scored[0], example.scored[0] + "<|endoftext|>"} & set(learned)
    assert sorted(shown.left_out.values()) == [1, 1, 198]
    lines = {f"Left out, {reason}: {n}." for reason, n in shown.left_out.items()}
    assert lines == {note for note in notes if note.startswith("Left out")}
    if start == "base":
        printed = cli("eval", chat_model, path).err
        assert len([line for line in lines if line in printed]) == 2
        assert "Left out, longer than 512 tokens: 1." in printed


def test_the_text_is_what_transformers_renders(tmp_path, chat_model):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "2"},
    ]
    tokenizer = load(chat_model).tokenizer
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend, chat_template=tokenizer.chat_template
    )
    shown = preview(saved(tmp_path / "a.jsonl", [{"messages": messages}]), base=chat_model)
    assert shown.examples[0].text == theirs.apply_chat_template(messages, tokenize=False)


def test_it_needs_no_weights_and_no_more_than_one_example_and_writes_nothing(
    tmp_path, chat_model, cli, monkeypatch
):
    (model := tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (model / name).write_bytes((chat_model / name).read_bytes())
    (model / "model.safetensors").write_text("These are no weights.", encoding="utf-8")
    record = chat("[red]Yes<b>\x1b[2J", "Yes", "Again", "Yes")
    record["messages"][3]["weight"] = 0
    path = saved(tmp_path / "a.jsonl", [record])
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    result = cli("train", path, "--from", model, "--preview", "--out", "m", "--lora", 4)
    assert (result.status, set(tmp_path.rglob("*"))) == (0, before)
    assert r"[red]Yes<b>\x1b[2J<|im_end|><|im_start|>assistant:⟦ Yes<|im_end|>⟧" in result.out
    assert "1 conversation kept" in result.out
    assert "Training would stop: Training needs at least two examples" in result.out
    page = preview(path, base=model)._repr_html_()
    assert "Yes&lt;b&gt;" in page
    assert page.count("<mark>") == 1


def test_a_long_document_is_streamed_and_only_its_opening_is_kept(tmp_path):
    (book := tmp_path / "book.txt").write_text("One line of a book.\n" * 200_000, encoding="utf-8")
    shown = preview([book, book])
    assert (shown.n_examples, shown.left_out) == (2, {})
    assert [(len(x.text) < 1.2e6, x.is_whole) for x in shown.examples] == [(True, False)] * 2
    assert len(repr(shown)) < 2_000


def test_plain_text_is_previewed_without_torch(tmp_path):
    (text := tmp_path / "a.txt").write_text("Some words. " * 20, encoding="utf-8")
    code = (
        "import sys, glassformer; glassformer.preview(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, text], text=True) == "False\n"


def test_text_is_divided_at_the_end_token_of_the_model(tmp_path, chat_model):
    bundle = load(chat_model)
    ends = (bundle.tokenizer.special_ids["<|im_end|>"],)
    (model := tmp_path / "model").mkdir()
    save_folder(replace(bundle, tokenizer=replace(bundle.tokenizer, end_ids=ends)), model)
    (book := tmp_path / "book.txt").write_text(
        "A tale.<|im_end|>Another.<|im_end|>", encoding="utf-8"
    )
    assert [x.text for x in preview(book, base=model).examples] == ["A tale.", "Another."]
    assert preview(book).n_examples == 1


def test_the_model_decides_what_pairs_become(tmp_path, chat_model):
    path = saved(
        tmp_path / "a.jsonl", [chat("Hi", "Hello", "Add\n1", "2\n\n3", system="Be brief.")]
    )
    whole = [[" Hello<|im_end|>", " 2\n\n3<|im_end|>"]]
    assert [x.scored for x in preview(pairs=path, base=chat_model).examples] == whole
    assert preview(pairs=path).kind == "conversations"
    texts = [x.text for x in preview(pairs=path, model="tiny-transformer").examples]
    assert texts == ["Be brief. Hi\nHello", "Be brief. Hi Hello Add 1\n2 3"]
    assert evaluate(chat_model, pairs=path).bytes == len("Hello2\n\n3")


@pytest.mark.parametrize("spoiled", ["training", "validation", "eval"])
def test_a_loss_over_no_tokens_is_an_error(tmp_path, chat_model, spoiled):
    good = saved(tmp_path / "good.jsonl", [chat(f"Say {n}.", str(n)) for n in range(9)])
    bad = saved(tmp_path / "bad.jsonl", [chat(f"Say {n}.") for n in range(9)])
    files, validation = (good, bad) if spoiled == "validation" else (bad, good)
    with pytest.raises(UserError, match=r"(?s)no answer to score.*no answer to learn: 9"):
        if spoiled == "eval":
            evaluate(chat_model, bad)
        train(files, validation=validation, out=tmp_path / "m", steps=2)


def test_answers_that_the_template_does_not_write_are_no_loss_of_zero(tmp_path, chat_model):
    bundle = load(chat_model)
    mute = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (model := tmp_path / "model").mkdir()
    save_folder(replace(bundle, tokenizer=replace(bundle.tokenizer, chat_template=mute)), model)
    path = saved(tmp_path / "a.jsonl", [chat(f"Say {n}.", "Yes.") for n in range(9)])
    shown = preview(path, base=model)
    assert (shown.n_examples, *shown.left_out.values()) == (0, 9)
    with pytest.raises(UserError, match="no token to score"):
        train(path, base=model, out=tmp_path / "m", steps=2, progress=False)
    with pytest.raises(UserError, match=r"(?s)no text to score.*writes no answer: 9"):
        evaluate(model, path)


def test_copies_never_lie_on_both_sides_and_a_given_overlap_is_counted(tmp_path):
    records = [chat(f"Say {n % 25}." + " " * (n % 2), f"It is {n % 25}.") for n in range(100)]
    path = saved(tmp_path / "a.jsonl", records)
    rows, _ = tokenized(tmp_path / "m", files=path)
    assert (len(rows["training"]), len(rows["validation"])) == (92, 8)
    assert not set(rows["training"]) & set(rows["validation"])
    given = saved(tmp_path / "b.jsonl", [records[0], chat("New?", "New.")])
    assert "also trained on: 1 of 2" in repr(preview(path, validation=given))


class Writer:
    """Random records, in which every string is a marker that knows its field and its fate."""

    def __init__(self, seed):
        self.dice, self.numbers = random.Random(seed), count()
        self.learned, self.read, self.stray = set(), set(), {}

    def text(self, fate):
        fate.add(marker := f"m{next(self.numbers)}m")
        return marker

    def strays(self):
        names = self.dice.sample(["id", "source", "note", "meta"], self.dice.randint(0, 2))
        found = {name: self.text(self.stray.setdefault(name, set())) for name in names}
        return {name: {"deep": [x]} if name == "meta" else x for name, x in found.items()}

    def turns(self, fate, role="role", content="content"):
        turns = []
        for n_left in reversed(range(self.dice.randint(1, 2))):
            is_off = n_left and self.dice.random() < 0.5
            said = self.read if is_off else fate
            turns.append({role: "user", content: self.text(self.read)} | self.strays())
            if self.dice.random() < 0.3:
                call = {"name": self.text(said), "arguments": json.dumps({"a": self.text(said)})}
                turns.append({role: "assistant", "function_call": call, "weight": int(not is_off)})
                turns.append({role: "function", content: self.text(self.read)})
            answer = {role: "assistant", content: [{"type": "text", "text": self.text(said)}]}
            if self.dice.random() < 0.3:
                answer["reasoning_content"] = self.text(said)
            turns.append(answer | ({"weight": 0} if is_off else {}) | self.strays())
        return turns

    def record(self):
        text, read, learned = self.text, self.read, self.learned
        shapes = [
            lambda: {"messages": self.turns(learned)},
            lambda: {"conversations": json.dumps(self.turns(learned, "from", "value"))},
            lambda: {
                "prompt": [*self.turns(read), {"role": "user", "content": text(read)}],
                "completion": text(learned),
            },
            lambda: {"question": text(read), "context": text(read), "answer": text(learned)},
            lambda: {"conversation": [{"input": text(read), "output": text(learned)}]},
            lambda: {
                "history": [[text(read), text(learned)]],
                "instruction": text(read),
                "input": text(read),
                "output": text(learned),
            },
        ]
        record = self.dice.choice(shapes)() | self.strays()
        if self.dice.random() < 0.3:
            record["system"] = text(read)
        if self.dice.random() < 0.3:
            record["tools"] = json.dumps([{"name": text(read), "description": text(read)}])
        return record


def markers(value):
    return set(re.findall(r"m\d+m", str(value)))


@pytest.mark.parametrize("seed", range(25))
def test_every_text_is_used_or_reported_and_nothing_unwanted_is_scored(tmp_path, seed):
    writer = Writer(seed)
    records = [writer.record() for _ in range(5)]
    flags = [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"images": ["a.png"]}]
    n_bad = writer.dice.randint(0, 2)
    records[:n_bad] = [record | writer.dice.choice(flags) for record in records[:n_bad]]
    kept = markers(records[n_bad:])
    path = saved(tmp_path / "a.jsonl", writer.dice.sample(records, 5))
    shown = preview(
        **{writer.dice.choice(["files", "pairs"]): path}, steps=2, model="tiny-gpt", seq=2048
    )

    assert markers([x.scored for x in shown.examples]) == writer.learned & kept
    assert markers([x.text for x in shown.examples]) == (writer.learned | writer.read) & kept
    of_records = sum(n for reason, n in shown.left_out.items() if reason.startswith("records"))
    assert (shown.n_examples, of_records) == (5 - n_bad, n_bad)
    for name, unread in writer.stray.items():
        counted = sum(n for reason, n in shown.left_out.items() if repr(name) in reason)
        assert counted == len(unread & kept)


def test_it_asks_before_the_usual_length_drops_most_examples(tmp_path):
    long = [chat(f"Count from {n}.", " ".join(map(str, range(n, n + 900)))) for n in range(8)]
    path = saved(tmp_path / "long.jsonl", [*long, chat("Hi.", "Hello."), chat("Bye.", "Bye.")])
    with pytest.raises(UserError, match="8 of the 10 examples") as refusal:
        train(path, out=tmp_path / "m", steps=1, progress=False)
    keep_all, keep_short = map(int, re.findall(r"--seq (\d+)", str(refusal.value)))
    assert preview(path, steps=1, seq=keep_all).n_examples == 10
    assert preview(path, steps=1, seq=keep_short).n_examples == 2
