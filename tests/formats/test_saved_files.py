"""Whatever a release saved still opens, gives the same outputs, and finishes its run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import glassformer

SAVED = Path(__file__).parent / "1"
OUTPUTS = json.loads((SAVED / "outputs.json").read_text(encoding="utf-8"))


def copy_of(version, tmp_path):
    """One in which the stopped runs find their data, which they name by its full path."""
    folder = shutil.copytree(SAVED.with_name(str(version)), tmp_path / "saved")
    for path in folder.glob("*/checkpoint/request.json"):
        text = path.read_text(encoding="utf-8").replace(f"/format-{version}", folder.as_posix())
        record = json.loads(text)
        del record["checksum"]
        path.write_text(json.dumps(record), encoding="utf-8")
    return folder


@pytest.fixture
def desk(tmp_path):
    return copy_of(1, tmp_path)


def history(folder, key):
    lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [point[key] for point in map(json.loads, lines) if key in point]


def assert_same_logits(folder, name):
    bundle = glassformer.load(folder, "cpu")
    ids, source = torch.tensor([bundle.tokenizer.encode_prompt("The pear is")]), None
    if bundle.model.config.has_encoder:
        source = torch.tensor(bundle.tokenizer.encode_sources(["Die Birne 1 ist rot."]))
    expected = load_file(SAVED / "logits.safetensors")[name]
    torch.testing.assert_close(bundle.model(ids, source=source), expected, atol=1e-3, rtol=0)


def test_a_language_model_writes_and_scores_as_it_did():
    folder, expected = SAVED / "language-model", OUTPUTS["language-model"]
    assert_same_logits(folder, "language-model")
    written = glassformer.generate(folder, "The pear", max_tokens=20, temperature=0, device="cpu")
    assert written.text == expected["text"]
    scores = glassformer.evaluate(folder, SAVED / "book.txt", progress=False)
    assert scores.nats_per_byte == pytest.approx(expected["nats_per_byte"], rel=1e-4)


def test_a_translator_translates_as_it_did():
    assert_same_logits(SAVED / "translator", "translator")
    expected = OUTPUTS["translator"]
    found = glassformer.translate(SAVED / "translator", list(expected), device="cpu")
    assert found.texts == list(expected.values())


@pytest.mark.parametrize("name", ["stopped-text", "stopped-pairs", "stopped-lora"])
def test_a_stopped_run_finishes_with_the_same_model(desk, name):
    steps = []
    run = glassformer.resume(desk / name, progress=lambda e: steps.append(getattr(e, "step", 99)))
    assert (min(steps), run.steps) == (8, OUTPUTS[name]["steps"])
    assert run.validation_loss == pytest.approx(OUTPUTS[name]["validation_loss"], rel=1e-4)
    assert_same_logits(run.folder, name)


def test_a_stopped_run_says_so_if_its_files_are_read_by_other_rules(desk):
    events = []
    glassformer.resume(desk / "stopped-lora", progress=events.append)
    assert "goes on with the tokens that it saved" in str(events)


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("stopped-text", "book.txt", lambda text: text + "."),
        ("stopped-pairs", "pairs.tsv", lambda text: text + "Eins\tOne\nZwei\tTwo\n"),
        ("stopped-pairs", "pairs.tsv", str.upper),
        ("stopped-lora", "chats.jsonl", lambda text: text + text.partition("\n")[0]),
        ("stopped-lora", "chats.jsonl", lambda text: '{"prompt": "Hi", "completion": "Ho"}\n' * 9),
    ],
)
def test_a_stopped_run_refuses_data_that_has_plainly_changed(desk, name, file, change):
    (desk / file).write_text(change((desk / file).read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(glassformer.UserError, match="has changed"):
        glassformer.resume(desk / name, progress=False)


def test_a_stopped_run_refuses_another_base_model(desk):
    path = desk / "language-model" / "model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, desk / "other")
    (desk / "other").replace(path)
    with pytest.raises(glassformer.UserError, match="base model has changed"):
        glassformer.resume(desk / "stopped-lora", progress=False)


def test_a_stopped_runs_history_gets_its_learning_rates(desk):
    run = glassformer.resume(desk / "stopped-text", progress=False)
    shares = map(run.recipe.schedule.rate, range(run.steps))
    rates = [share * run.recipe.tuning.rate for share in shares]
    assert history(run.folder, "rate") == pytest.approx(rates)


def test_a_finished_run_is_recalled(desk):
    run = glassformer.resume(desk / "translator", progress=False)
    assert (run.was_finished, run.steps, run.recipe.model.d_model) == (True, 400, 16)


def test_a_recipe_repeats_its_run(tmp_path):
    recipe = SAVED / "language-model" / "recipe.json"
    summary = json.loads(recipe.read_text(encoding="utf-8"))["summary"]
    run = glassformer.train(
        SAVED / "book.txt", out=tmp_path / "again", recipe=recipe, device="cpu", progress=False
    )
    assert (run.steps, run.parameters) == (summary["steps"], summary["parameters"])
    rates = [share * run.recipe.tuning.rate for share in history(recipe.parent, "rate")]
    assert history(run.folder, "rate") == pytest.approx(rates)
    # It was saved with AVX2. AVX-512 rounds otherwise: the gap is about 1e-5 at step 20, and
    # grows to 4% by the last. So the first steps are the close check.
    losses = history(recipe.parent, "loss")[:15]
    assert history(run.folder, "loss")[:15] == pytest.approx(losses, rel=1e-4)
    assert run.validation_loss == pytest.approx(summary["validation_loss"], rel=0.1)


def test_a_changed_model_opens_and_its_stopped_run_finishes(tmp_path):
    folder = copy_of(2, tmp_path)
    edit, expected = folder / "edit.py", load_file(folder / "logits.safetensors")["changed-model"]
    glassformer.resume(folder / "stopped-changed", edit=edit, progress=False)
    for name in ("changed-model", "stopped-changed"):
        bundle = glassformer.load(folder / name, "cpu", edit=edit)
        ids = torch.tensor([bundle.tokenizer.encode_prompt("The pear is")])
        torch.testing.assert_close(bundle.model(ids), expected, atol=1e-3, rtol=0)


def test_a_base_in_nf4_opens_with_its_adapter():
    folder = SAVED.with_name("2") / "qlora"
    bundle, expected = glassformer.load(folder, "cpu"), load_file(folder / "logits.safetensors")
    ids = torch.tensor([bundle.tokenizer.encode_prompt("The pear is")])
    torch.testing.assert_close(bundle.model(ids), expected["qlora"], atol=1e-3, rtol=0)
