import json
import signal

import pytest
import torch

from glassformer import UserError, cost, load, resume, train
from glassformer.store.snapshots import snapshots
from glassformer.training.events import Note, Stepped
from glassformer.training.interrupts import Interrupted

pytestmark = pytest.mark.usefixtures("no_samples")
IDS = torch.arange(12)[None]


def logits(bundle):
    with torch.no_grad():
        return bundle.model(IDS)


def files(folder):
    return {x.step: x.path.read_bytes() for x in snapshots(folder)}


def add_norm(model):
    class Normed(torch.nn.Module):
        def __init__(self, ffn):
            super().__init__()
            self.ffn, self.norm, self.extra = ffn, torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)

        def forward(self, x):
            return self.ffn(self.extra(self.norm(x.mT).mT))

    model.decoder.blocks[0].ffn = Normed(model.decoder.blocks[0].ffn)


@pytest.mark.parametrize("edit", [None, add_norm])
def test_a_listener_gets_the_model_of_each_snapshot_and_disturbs_nothing(edit, book, quick):
    seen, events = {}, []

    def meddle(event):
        events.append(event)
        if isinstance(event, Stepped) and event.step in (1, 4, 12):
            seen[event.step] = logits(event.bundle)
            event.bundle.model.train()(IDS).sum().backward()
            event.bundle.model.head.weight.data.zero_()

    options = {"edit": edit, "changes": {"dropout": 0.1}}
    run = quick(book, snapshots=5, progress=meddle, **options)
    alone = quick(book, name="alone", **options)
    assert torch.equal(logits(run.bundle), logits(alone.bundle))
    kept = {x.step: logits(x.load(edit)) for x in snapshots(run)}
    assert list(kept) == [0, 1, 2, 4, 12]
    assert not kept[0].any()  # an untrained model's guess is uniform
    for step, expected in seen.items():
        torch.testing.assert_close(kept[step], expected)
    assert any("up to 5 snapshots" in x.text for x in events if isinstance(x, Note))
    with pytest.raises(UserError, match="inside the listener"):
        _ = events[-1].bundle

    lines = (run.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    last, recipe = json.loads(lines[-1]), run.recipe
    assert sum("validation_loss" in line for line in lines) == 3
    assert last["tokens"] == 12 * recipe.feed.batch * recipe.feed.seq
    sizes = {"batch": recipe.feed.batch, "seq": recipe.feed.seq, "optimizer": "muon"}
    # The core depends on the CPU, and the fused one computes its scores again to go backward.
    step = cost(recipe.model, precision="fp32", attention=recipe.workload.attention, **sizes)
    stock = step.to_dict()["flops"]["train_step"]
    added = 6 * 16 * 16 * last["tokens"] if edit else 0
    assert last["flops"] == pytest.approx(12 * stock + added, rel=1e-9)


def test_snapshots_survive_a_stop_and_go_with_their_model(book, quick, tmp_path):
    def stop(event):
        if isinstance(event, Stepped) and event.step == 3:
            signal.raise_signal(signal.SIGINT)

    def crash(event):
        if isinstance(event, Stepped) and event.step == 9:
            raise MemoryError

    with pytest.raises(Interrupted):
        quick(book, snapshots=5, progress=stop)
    with pytest.raises(MemoryError):
        resume(tmp_path / "m", progress=crash)
    folder = resume(tmp_path / "m", progress=False).folder
    assert files(folder) == files(quick(book, name="whole", snapshots=5).folder)
    quick(book, steps=2, snapshots=9, overwrite=True)
    assert list(files(folder)) == [0, 1, 2]
    quick(book, steps=1, overwrite=True)
    assert not (folder / "snapshots").exists()


def test_under_lora_a_snapshot_is_the_adapter_alone(book, quick, tmp_path):
    base, seen = quick(book).folder, {}

    def look(event):
        if isinstance(event, Stepped):
            seen[event.step] = logits(event.bundle)

    for name, targets in ("first", None), ("second", "v"):  # the second's base has an adapter
        options = {"lora": 2, "lora_alpha": 6 if targets else 1, "lora_targets": targets}
        options |= {"steps": 3, "snapshots": 3, "progress": look, "changes": {"rate": 0.05}}
        seen[0] = logits(load(base))
        base = train(book, out=tmp_path / name, base=base, device="cpu", **options).folder
        assert not torch.allclose(seen[0], seen[3], atol=1e-3)
        for snapshot in snapshots(base):
            assert snapshot.path.stat().st_size < (base / "model.safetensors").stat().st_size / 3
            torch.testing.assert_close(logits(snapshot.load()), seen[snapshot.step])
