"""DPO, from the loss to the command."""

import json
import math
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from twins import make_twin, open_weights_alone, save_twin

from glassformer import Workload, evaluate, load, resume, train
from glassformer.config.optimizer import OptimizerConfig
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of
from glassformer.edits.departures import departures
from glassformer.step.batch import IGNORE, Batch
from glassformer.step.dpo import DPO
from glassformer.step.learner import Learner
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.messages import exchange
from glassformer.training.events import Stepped, Validated
from glassformer.training.interrupts import Interrupted
from glassformer.training.machine import Machine
from glassformer.training.reference import PreferenceTrainer


def test_the_loss_and_the_gradients_are_trls(tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    from transformers import PreTrainedTokenizerFast

    theirs, their_reference = make_twin("llama"), make_twin("llama")
    model, reference = (
        open_weights_alone(save_twin(twin, tmp_path / name))
        for name, twin in {"model": theirs, "reference": their_reference}.items()
    )
    tokens = torch.randint(1, 300, (3, 2, 12))
    tokens[:, 1, :4] = tokens[:, 0, :4]
    places, ends = torch.arange(12), torch.tensor([[12, 7], [5, 9], [8, 8]])[..., None]
    is_answer = (places >= 4) & (places < ends)
    tokenizer_file = str(tmp_path / "model" / "tokenizer.json")
    trainer = trl.DPOTrainer(
        theirs,
        their_reference,
        trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_file=tokenizer_file, eos_token="<|endoftext|>"
        ),
    )
    inputs = {"input_ids": tokens, "attention_mask": places < ends, "completion_mask": is_answer}
    chosen_first = {name: x.transpose(0, 1).flatten(0, 1).long() for name, x in inputs.items()}
    expected = trainer.compute_loss(theirs, chosen_first)
    expected.backward()
    for parameter in theirs.parameters():  # as weights, they are read into our layout
        parameter.data = parameter.grad
    gradients = open_weights_alone(save_twin(theirs, tmp_path / "gradients"))

    batch = Batch(tokens[..., :-1], tokens.where(is_answer, IGNORE)[..., 1:])
    with torch.no_grad():
        batch = batch._replace(reference=DPO(reference, departures(reference), beta=0.3)(batch))
    before = {name: x.clone() for name, x in model.state_dict().items()}
    learner = Learner(
        model,
        Workload(optimizer="sgd"),
        OptimizerConfig(rate=1),
        objective=lambda *arguments: DPO(*arguments, beta=0.3),
    )
    assert abs(expected.item() - math.log(2)) > 0.05
    assert_close(learner.step(batch.split(2)), expected.detach())
    for name, gradient in gradients.named_parameters():
        assert_close(before[name] - model.get_parameter(name), gradient, atol=2e-5, rtol=1e-4)


@pytest.fixture
def dpo(preferences, chat_model, tmp_path):
    def call(name="m", base=chat_model, progress=False, changes=(), **options):
        changes = {"precision": "fp32", "rate": 0.01} | dict(changes)
        options |= {"base": base, "progress": progress, "changes": changes, "device": "cpu"}
        return train(preferences, out=tmp_path / name, **{"batch": 6} | options)

    return call


def log_probability(bundle, question, answer):
    [encoded] = encode_conversations(bundle.tokenizer, [exchange(question, answer)])
    ids, scored = torch.tensor(encoded.ids), torch.tensor(encoded.scored)
    every = bundle.model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
    return every[scored[1:]].sum().item()


@pytest.mark.parametrize("lora", [None, 2])
def test_the_chosen_answer_comes_to_win_and_the_report_is_true(lora, dpo, chat_model, tmp_path):
    records = [{"prompt": f"new {n}", "chosen": "yes " * n, "rejected": "NO"} for n in (1, 2, 3)]
    (held_out := tmp_path / "held-out.json").write_text(json.dumps(records), encoding="utf-8")
    run = dpo(lora=lora, epochs=2, validation=held_out, changes={"dpo_beta": 0.05, "rate": 0.02})
    before, after = (
        torch.tensor(
            [
                [log_probability(bundle, x["prompt"], x[side]) for side in ("chosen", "rejected")]
                for x in records
            ]
        )
        .diff()
        .neg()
        for bundle in (load(chat_model, "cpu"), load(run.folder, "cpu"))
    )
    loss = -(0.05 * (after - before)).sigmoid().log().mean()
    assert run.starting_loss == pytest.approx(math.log(2))
    assert run.validation_loss == pytest.approx(loss.item(), abs=1e-4)
    assert (run.starting_win_rate, run.reward_accuracy) == (0, 1)
    assert run.win_rate == pytest.approx((after > 0).float().mean().item())
    assert lora or run.win_rate > 0
    scores = evaluate(run.folder, held_out, progress=False)
    assert scores.win_rate == run.win_rate
    assert scores.nats_per_byte == pytest.approx(run.nats_per_byte, rel=1e-4)
    assert f"likelier than the rejected one in {run.win_rate:.0%}" in run.report()
    base = replace(load(chat_model, "cpu"), tokenizer=run.bundle.tokenizer)  # prompted as trained
    first = evaluate(base, held_out, progress=False).nats_per_byte
    assert run.starting_nats_per_byte == pytest.approx(first, rel=1e-4)


def test_the_reference_is_the_model_that_was_given_with_its_edit_and_no_dropout(dpo, chat_model):
    def edit(model):
        model.head.register_forward_hook(lambda head, inputs, logits: 9 * logits)
        model.decoder.blocks[0].ffn.activation = torch.nn.Sequential(torch.nn.Dropout(0.5))

    events = []
    run = dpo(steps=3, edit=edit, changes={"rate": 0}, progress=events.append)
    assert "No step beat the starting model" in run.report()
    losses = [event.loss for event in events if isinstance(event, Stepped)]
    assert losses == pytest.approx([math.log(2)] * 3, abs=1e-4)
    assert {x.reward_accuracy for x in events if isinstance(x, Validated)} == {0.5}


def test_a_run_of_epochs_resumes_bit_for_bit(dpo, tmp_path):
    def stop(event):
        if isinstance(event, Stepped) and event.step == 4:
            signal.raise_signal(signal.SIGTERM)

    options = {"lora": 2, "epochs": 1.5}
    with pytest.raises(Interrupted):
        dpo(progress=stop, **options)
    resumed, whole = resume(tmp_path / "m", progress=False), dpo("whole", **options)
    assert resumed.best_step > 4
    assert (resumed.validation_loss, resumed.samples) == (whole.validation_loss, whole.samples)
    weights = (load_file(run.folder / "model.safetensors") for run in (resumed, whole))
    assert_close(*weights, atol=0, rtol=0)
    assert resume(tmp_path / "m").samples == whole.samples


def test_a_short_run_scores_only_what_it_has_time_to_learn(dpo, preferences, monkeypatch, tmp_path):
    now, score = SimpleNamespace(seconds=0.0), PreferenceTrainer._log_probabilities

    def slowly(trainer, batch):
        now.seconds += 2
        return score(trainer, batch)

    for module in ("api.train", "api.trained", "training.clock", "training.loop"):
        monkeypatch.setattr(
            f"glassformer.{module}.time", SimpleNamespace(monotonic=lambda: now.seconds)
        )
    monkeypatch.setattr(PreferenceTrainer, "_log_probabilities", slowly)
    run = dpo(minutes=1, batch=1, changes={"validate_every": 99, "validation_tokens": 1})
    assert (run.steps, run.seconds < 60) == (9, True)  # of 36 records
    base, recipe = run.recipe.base, run.folder / "recipe.json"
    again = train(preferences, base=base, out=tmp_path / "again", recipe=recipe, progress=False)
    assert again.validation_loss == run.validation_loss < math.log(2)


def test_there_is_room_for_both_answers_of_a_record(dpo, monkeypatch):
    roomy = dpo(steps=1).recipe
    one_record = replace(roomy.workload, batch=2, accumulation=4, attention="fused")
    budget = timeline_of(Job(roomy.model, one_record)).peak - 1
    tight = Machine("cpu", 1, "fp32", budget, can_compile=False, prefers_explicit=False)
    monkeypatch.setattr("glassformer.training.prepare.measure_machine", lambda *_, **__: tight)
    assert dpo("tight", steps=1).recipe.workload.recompute


def test_records_that_share_a_prompt_are_not_split_and_equal_answers_are_counted(
    cli, preferences, chat_model, tmp_path
):
    records = [
        {"prompt": f"q{n % 2}", "chosen": f"a{n}", "rejected": f"a{n if n < 4 else 0}"}
        for n in range(20)
    ]
    preferences.write_text(json.dumps(records), encoding="utf-8")
    result = cli("train", preferences, "--from", chat_model, "--out", tmp_path / "m", "--steps", 1)
    assert "10 to train on and 10 to validate on" in result.err
    assert "whose two answers are the same: 4." in result.err


def test_a_run_says_how_much_it_learns_and_validates(cli, preferences, chat_model, tmp_path):
    def run(validation_tokens):
        options = "--lora", 2, "--steps", 1, "--set", f"validation_tokens={validation_tokens}"
        data = preferences, "--validation", preferences
        return cli("train", *data, "--from", chat_model, "--out", out, "--overwrite", *options)

    out = tmp_path / "m"
    short = run(1)
    weights = load_file(out / "model.safetensors")
    n_learned = sum(x.numel() for name, x in weights.items() if ".lora_" in name)
    assert f"and {n_learned:,} that LoRA learns" in short.err
    assert "rate=0.0075 " in short.err  # 0.3 of 0.4 over a width of 16
    assert "Trained a rank-2 adapter on" in short.out
    [enough] = re.findall(r"scores the first 1 of .* validation_tokens=(\d+)", short.err)
    assert "scores the first" not in run(enough).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "dropout=0.1"], "has no dropout"),
        (["--set", "learning_rate=1e-5"], "Use --set rate="),
        (["--set", "beta=0.2"], "DPO's is dpo_beta"),
        (["--validation", "CHATS"], "Only the training data is preference records"),
    ],
)
def test_a_mistake_is_named(cli, preferences, chat_model, tmp_path, options, message):
    (chats := tmp_path / "c.json").write_text('{"prompt": "a", "completion": "b"}', "utf-8")
    options = [chats if option == "CHATS" else option for option in options]
    result = cli("train", preferences, "--from", chat_model, "--out", tmp_path / "m", *options)
    assert (result.status, message in result.err) == (2, True)
