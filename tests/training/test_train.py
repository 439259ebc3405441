"""From files to a model folder, through the command and through Python."""

import json
import math
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from glassformer import Transformer, UserError, evaluate, load, train, translate
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of
from glassformer.step.learner import Learner
from glassformer.training import machine
from glassformer.training.events import Note, Planned, Validated
from glassformer.training.trainer import Trainer


def weights(run):
    return load_file(run.folder / "model.safetensors")


def same_weights(first, second):
    return all(map(torch.equal, weights(first).values(), weights(second).values()))


def test_the_command_leaves_a_whole_folder_and_one_json_object(cli, book, tmp_path):
    out = tmp_path / "m"
    result = cli("train", book, "--out", out, "--steps", 40, "--json")
    record = json.loads(result.out)
    assert record["steps"] == 40
    assert record["parameters"] == sum(p.numel() for p in load(out).model.parameters())
    assert "vocab_size=" in result.err
    assert {path.name for path in out.iterdir()} == {
        "config.json", "model.safetensors", "tokenizer.json",
        "recipe.json", "metrics.jsonl", "loss.svg",
    }  # fmt: skip
    metrics = [
        json.loads(line)
        for line in (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    assert metrics[-1]["validation_loss"] < 0.6 * metrics[0]["loss"]
    assert len(ElementTree.parse(out / "loss.svg").findall(".//{*}polyline")) == 2
    assert (
        load_file(out / "model.safetensors").keys()
        == dict(load(out).model.named_parameters()).keys()
    )


def test_the_default_path_needs_no_compiler(book, tmp_path):
    command = [
        sys.executable,
        "-m",
        "glassformer",
        "train",
        book,
        "--out",
        tmp_path / "m",
        "--steps",
        "3",
    ]
    bare = os.environ | {"PATH": "", "CC": "none", "CXX": "none"}
    subprocess.run(command, env=bare, check=True, capture_output=True)
    assert (tmp_path / "m" / "model.safetensors").exists()


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_a_run_against_the_clock_is_repeated_exactly_from_its_recipe(
    kind, book, table, tmp_path, quick
):
    data = {"files": book} if kind == "text" else {"pairs": table}
    changes = {"dropout": 0.1, "input_noise": 0.1, "token_splitting": 0.1}
    first = train(
        **data, out=tmp_path / "a", minutes=0.025, changes=changes, device="cpu", progress=False
    )
    again = train(
        **data, out=tmp_path / "b", recipe=tmp_path / "a/recipe.json", device="cpu", progress=False
    )
    assert again.steps == first.steps
    assert same_weights(first, again)


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_an_epoch_reads_each_example_once(kind, book, table, quick, monkeypatch):
    read, step = [], Learner.step

    def noting(learner, batches, *arguments):
        read.extend(tuple(row[row >= 0].tolist()) for batch in batches for row in batch.labels)
        return step(learner, batches, *arguments)

    monkeypatch.setattr(Learner, "step", noting)
    options = {"steps": None, "epochs": 2, "changes": {"token_splitting": 0}}
    if kind == "text":
        tokenizer = quick(book, validation=book, batch=8, **options).bundle.tokenizer
        n_windows = len(tokenizer.encode(book.read_text(encoding="utf-8"))) / len(read[0])
        assert 2 * (n_windows - 2) <= len(read) < 2 * n_windows + 8
        return
    lines = sorted(set(table.read_text(encoding="utf-8").splitlines(keepends=True)))
    table.write_text("".join(lines), encoding="utf-8")
    tokenizer = quick(pairs=table, validation=table, batch=50, **options).bundle.tokenizer
    targets = [line.split("\t")[1].strip() for line in lines]
    assert sorted(map(tokenizer.decode, read)) == sorted(2 * targets)


def test_one_slow_first_step_does_not_end_a_timed_run(book, tmp_path, monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    clock = SimpleNamespace(monotonic=lambda: now.seconds)
    for module in ("api.train", "api.trained", "training.clock", "training.loop"):
        monkeypatch.setattr(f"glassformer.{module}.time", clock)
    step = Trainer.step

    def slow_at_first(trainer, number, rate):
        now.seconds += 1 if number else 20
        return step(trainer, number, rate)

    monkeypatch.setattr(Trainer, "step", slow_at_first)
    run = train(
        book, out=tmp_path / "m", minutes=1, batch=4, seq=8, changes={"d_model": 16}, progress=False
    )
    assert 30 < run.steps <= 41
    assert 51 < run.seconds <= 60


def test_compiling_leaves_plain_keys_and_the_same_weights(book, quick, monkeypatch):
    # The compiler's wrappers are what matter here, so it traces the model but builds no code.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    plain, compiled = (
        quick(book, name=str(on), steps=3, changes={"compile": on}) for on in (False, True)
    )
    torch.testing.assert_close(weights(compiled), weights(plain))


def test_the_seed_decides_the_model(book, quick):
    first, same, other = (
        quick(book, name=name, seed=seed) for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert same_weights(first, same)
    assert not same_weights(first, other)


def test_every_kind_of_choice_can_be_overridden(book, quick):
    changes = {
        "Norm": "LayerNorm",
        "vocab_size": 270,
        "optimizer": "adamw",
        "rate": 0.003,
        "warmup": 2,
    }
    recipe = quick(book, batch=3, seq=20, recompute=True, changes=changes).recipe
    assert (recipe.model.norm, recipe.model.vocab_size, recipe.model.context) == (
        "layernorm",
        270,
        20,
    )
    assert (recipe.feed.batch, recipe.workload.optimizer, recipe.workload.recompute) == (
        3,
        "adamw",
        True,
    )
    assert (recipe.tuning.rate, recipe.schedule.warmup) == (0.003, 2)


def test_one_endless_word_trains_and_makes_no_endless_token(book, quick):
    book.write_text("ab" * 100_000, encoding="utf-8")
    tokenizer = load(quick(book, steps=2).folder).tokenizer
    assert max(map(len, tokenizer.backend.get_vocab())) <= 256


def test_a_corpus_shorter_than_the_context_gets_a_smaller_one(book, quick):
    book.write_text(book.read_text(encoding="utf-8")[:150], encoding="utf-8")
    assert quick(book, seq=512).recipe.model.context < 40


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "empty|no text"),
        (b"Too short.", [], "only 10 bytes"),
        (bytes(range(256)) * 9, [], "is not text"),
        (None, ["--set", "n_layer=2"], "Did you mean 'n_layers'"),
        (None, ["--columns", "2,1"], "use --field"),
        (None, ["--set", "dpo_beta=1"], "text has no dpo_beta"),
        (None, ["--lora", "4"], "--from"),
        (None, ["--minutes", "1"], "one of --minutes, --steps"),
        (None, ["--epochs", "1"], "one of --minutes, --steps, --epochs"),
        (None, ["--model", "tiny-transformer"], "learns from pairs"),
        (None, ["--model", "tiny-bert"], "encoder alone"),
        (None, ["--from", "tiny-gpt"], "no weights"),
        (None, ["--device", "tpu"], "Unknown device"),
        (None, ["--set", "d_model=1000000"], "GB is free"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(cli, book, tmp_path, content, options, message):
    if content is not None:
        book.write_bytes(content)
    result = cli("train", book, "--out", tmp_path / "m", "--steps", 2, *options)
    assert result.status == 2
    assert any(part in result.err for part in message.split("|"))
    assert not (tmp_path / "m").exists()


def test_the_habits_of_other_trainers_are_named(cli, book, chat_model, tmp_path):
    with pytest.raises(UserError, match="Save records as JSON Lines"):
        train([{"prompt": "a", "completion": "b"}], base=chat_model, out=tmp_path / "m")
    for name, model in {"trained": chat_model, "shape": chat_model / "config.json"}.items():
        result = cli("train", book, "--model", model, "--out", tmp_path / name, "--steps", 1)
        assert (result.status, "use --from" in result.err) == (0, name == "trained")


def test_the_best_weights_are_kept_when_a_small_corpus_overfits(book, tmp_path, quick):
    lines = book.read_text(encoding="utf-8").splitlines(keepends=True)
    book.write_text("".join(lines[:25]), encoding="utf-8")
    (held_out := tmp_path / "held-out.txt").write_text("".join(lines[100:200]), encoding="utf-8")
    events, bare = [], {"dropout": 0, "input_noise": 0, "token_splitting": 0, "weight_decay": 0}
    changes = bare | {"d_model": 32, "validate_every": 5}
    run = quick(book, validation=held_out, steps=400, changes=changes, progress=events.append)
    scores = [event.nats_per_byte for event in events if isinstance(event, Validated)]
    assert run.steps < 400
    assert "by heart" in run.ended_early
    assert min(scores) < 0.96 * scores[-1]
    assert evaluate(run.folder, held_out, device="cpu").nats_per_byte == pytest.approx(
        min(scores), rel=1e-4
    )


def test_the_defaults_regularise_data_that_is_seen_often(book, quick):
    recipes = []

    def stop_at_the_plan(event):
        if isinstance(event, Planned):
            recipes.append(event.recipe)
            raise InterruptedError

    for steps in (2, 150):
        with pytest.raises(InterruptedError):
            quick(book, name=str(steps), steps=steps, batch=16, progress=stop_at_the_plan)
    once, often = recipes
    assert once.model.dropout == once.feed.input_noise == 0
    assert often.tuning.weight_decay > once.tuning.weight_decay
    assert often.feed.input_noise > 0


def test_sgd_learns_about_as_much_as_adamw(book, table, quick, no_samples):
    for data in ({"pairs": table}, {}):
        files, losses = () if data else (book,), {}
        for name in ("adamw", "sgd"):
            changes = {"optimizer": name, "validate_every": 40}
            run = quick(*files, steps=40, changes=changes, overwrite=True, **data)
            losses[name] = run.validation_loss
        guessing = math.log(run.recipe.model.vocab_size)
        assert guessing - losses["sgd"] > 0.6 * (guessing - losses["adamw"]) > 0


@pytest.mark.parametrize("lora", [None, 4])
def test_sgd_fine_tunes_about_as_well_as_adamw(lora, book, quick, tmp_path, no_samples):
    options, gains = {"base": quick(book).folder, "lora": lora, "steps": 10, "progress": False}, {}
    for name in ("adamw", "sgd"):
        run = train(book, out=tmp_path / name, changes={"optimizer": name}, device="cpu", **options)
        gains[name] = run.starting_loss - run.validation_loss
    assert gains["sgd"] > 0.4 * gains["adamw"] > 0


def test_the_metrics_have_the_learning_rates(book, quick):
    rates = {"rate": 0.004, "embedding_rate": 0.1, "muon_rate": 0.02}
    run = quick(book, steps=4, changes=rates | {"warmup": 0, "cooldown": 1})
    lines = (run.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    steps = [point for point in map(json.loads, lines) if "loss" in point]
    for name, rate in rates.items():
        expected = [rate * share for share in (1, 0.75, 0.5, 0.25)]
        assert [point[name] for point in steps] == pytest.approx(expected)


def test_a_batch_that_does_not_fit_is_split_and_learns_the_same(book, quick, monkeypatch):
    settings = {"batch": 12, "changes": {"optimizer": "sgd", "rate": 0.1, "dropout": 0}}
    whole = quick(book, name="whole", **settings)
    budget = timeline_of(Job(whole.recipe.model, whole.recipe.workload)).peak // 2
    tight = machine.Machine("cpu", 1, "fp32", budget, can_compile=False, prefers_explicit=False)
    monkeypatch.setattr("glassformer.training.prepare.measure_machine", lambda *_, **__: tight)
    split = quick(book, name="split", **settings)
    assert split.recipe.workload.accumulation > 1
    torch.testing.assert_close(weights(split), weights(whole))


def test_eval_scores_every_token_once_in_windows_that_do_not_overlap(cli, book, quick):
    folder = quick(book, seq=16).folder
    bundle, text = load(folder, "cpu"), book.read_text(encoding="utf-8")
    ids = torch.tensor([bundle.tokenizer.start_id, *bundle.tokenizer.encode(text)])
    windows = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    nats = sum(
        F.cross_entropy(bundle.model(x[None])[0], y, reduction="sum").item() for x, y in windows
    )
    scores = json.loads(cli("eval", folder, book, "--json").out)
    assert scores["nats_per_byte"] == pytest.approx(nats / len(text.encode()), rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(scores["nats_per_byte"] / math.log(2))


@pytest.mark.parametrize("model", [None, "tiny-transformer", "small-bart"])
def test_a_translator_learns_a_small_task(cli, tmp_path, model):
    pairs = [(f"{a} {b}", f"{b}{a}") for a in "abcdefgh" for b in "ijklmnop"]
    (table := tmp_path / "swap.tsv").write_text(
        "".join(f"{s}\t{t}\n" for s, t in pairs), encoding="utf-8"
    )
    changes = {"d_model": 32, "d_ff": 32, "n_layers": 1, "n_encoder_layers": 1, "precision": "fp32"}
    changes |= {"dropout": 0, "input_noise": 0, "vocab_size": 257, "validate_every": 100}
    out = tmp_path / "t"
    train(pairs=table, out=out, model=model, steps=200, batch=16, changes=changes, progress=False)
    assert translate(out, ["c k", "h i"]).texts == ["kc", "ih"]
    scores = json.loads(cli("eval", out, "--pairs", table, "--json").out)
    assert min(scores["chrf"], scores["exact"]) > 90


def test_misaligned_files_are_refused_with_both_counts_before_training(cli, tmp_path):
    (tmp_path / "a").write_text("one\ntwo\nthree\n", encoding="utf-8")
    (tmp_path / "b").write_text("eins\nzwei\n", encoding="utf-8")
    result = cli(
        "train", "--source", tmp_path / "a", "--target", tmp_path / "b", "--out", tmp_path / "t"
    )
    assert result.status == 2
    assert "3 lines" in result.err
    assert "has 2" in result.err


def test_examples_longer_than_the_context_are_counted(table, quick):
    with table.open("a", encoding="utf-8") as file:
        file.writelines(f"{'x y ' * 50}{n}\tlong\n" for n in range(3))
    events = []
    quick(pairs=table, validation=table, seq=40, progress=events.append)
    assert Note("Left out, longer than 40 tokens: 6.") in events  # three in each split


@pytest.mark.parametrize("lora", [None, 4])
def test_fine_tuning_learns_answers_and_opens_as_a_plain_model(book, tmp_path, quick, lora):
    base = quick(book, seq=128, changes={"d_model": 32})
    records = [{"instruction": f"say {n}", "input": "", "output": "the cat sat"} for n in range(60)]
    (chats := tmp_path / "chats.json").write_text(json.dumps(records), encoding="utf-8")
    tuned = train(chats, out=tmp_path / "f", base=base.folder, lora=lora, steps=25, progress=False)
    assert tuned.validation_loss < 0.9 * tuned.starting_loss
    assert load(tuned.folder).model.state_dict().keys() == weights(base).keys()
    assert torch.equal(weights(tuned)["head.weight"], weights(base)["head.weight"]) == bool(lora)
    scores = evaluate(tuned.folder, chats)
    assert scores.nats_per_token == pytest.approx(tuned.validation_loss, rel=0.1)
    assert scores.bytes == 60 * len("the cat sat")
    assert load(tuned.folder).tokenizer.chat_template
    with pytest.raises(UserError, match="Add --from"):
        train(chats, out=tmp_path / "again", recipe=tuned.folder / "recipe.json")


def test_fine_tuning_cannot_change_the_shape_or_its_own_base(book, quick):
    base = quick(book).folder
    with pytest.raises(UserError, match="decide d_model"):
        quick(book, name="other", base=base)
    with pytest.raises(UserError, match="same folder"):
        quick(book, base=base, overwrite=True)


def test_a_mixture_learns_with_all_of_its_experts_and_logs_their_loads(book, quick):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    changes = {"d_model": 32, "validate_every": 20}
    run = quick(book, model="tiny-moe", steps=60, batch=4, changes=changes, tensorboard=True)
    assert run.validation_loss < 0.5 * math.log(run.recipe.model.vocab_size)
    [(path, shares)] = run.expert_loads.items()
    assert (len(shares), sum(shares)) == (8, pytest.approx(1))
    assert 1 / 32 < min(shares) < max(shares) < 1 / 4
    assert f"from {min(shares):.1%} to {max(shares):.1%}" in run.report()
    lines = (run.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert run.expert_loads in [json.loads(line).get("expert_loads") for line in lines]
    log = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [point.step for point in log.Scalars(f"expert_loads/{path}/7")] == [20, 40, 60]


def test_an_encoder_alone_is_not_scored(book, quick):
    bundle = quick(book, steps=1).bundle
    bundle.model = Transformer(bundle.model.config.replace(encoder_only=True))
    with pytest.raises(UserError, match="encoder alone"):
        evaluate(bundle, book)


def test_tensorboard_gets_the_same_events(book, quick):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = quick(book, tensorboard=True)
    log = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [point.step for point in log.Scalars("loss")] == list(range(1, 13))
    assert log.Scalars("rate")[0].value == pytest.approx(run.recipe.tuning.rate)
    assert min(point.value for point in log.Scalars("validation_loss")) == pytest.approx(
        run.validation_loss
    )


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_a_gpu_trains_with_autocast(kind, book, table, tmp_path):
    data = {"files": book} if kind == "text" else {"pairs": table}
    run = train(**data, out=tmp_path / "m", steps=60, device="cuda", progress=False)
    assert run.recipe.workload.precision == "bf16-mixed"
    assert run.validation_loss < 0.6 * math.log(run.recipe.model.vocab_size)
