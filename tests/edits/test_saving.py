"""A changed model is saved and opened whole, or refused. It is never taken for a stock one."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from glassformer import Transformer, UserError, explain, export, load, save
from glassformer.edits.digest import digest_of
from glassformer.model import layers
from glassformer.model.lora import add_lora

STOCK = Path(__file__).parents[1] / "formats" / "1" / "language-model"
IDS = torch.tensor([[5, 60, 7, 280, 9]])
ACTIVATION = "decoder.blocks.0.ffn.activation"


class Power(nn.Module):
    def __init__(self, exponent):
        super().__init__()
        self.exponent, self.module = exponent, nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.noise = torch.randn(32)  # in no file, so it must be drawn alike again

    def forward(self, x):
        return self.module(x.relu() ** self.exponent) + self.noise


def power(exponent):
    return lambda model: model.set_submodule(ACTIVATION, Power(exponent))


def delete_block(model):
    del model.decoder.blocks[0]


def halve_head(model):
    model.head.weight *= 0.5


@pytest.fixture
def changed(tmp_path):
    bundle = load(STOCK, "cpu", edit=power(2))
    module = bundle.model.get_submodule(ACTIVATION)
    module.module.weight.data.normal_()
    module.calls += 7
    return bundle, save(bundle, tmp_path / "changed")


def test_a_stock_model_is_saved_as_it_was_loaded(tmp_path):
    bundle = load(STOCK, "cpu")
    folder = save(bundle, tmp_path / "again")
    assert torch.equal(load(folder, "cpu").model(IDS), bundle.model(IDS))
    assert "edit" not in json.loads((folder / "config.json").read_text())
    with pytest.raises(UserError, match="overwrite=True"):
        save(bundle, folder)
    assert save(bundle, folder, overwrite=True) == folder
    with pytest.raises(UserError, match="tokenizer"):
        save(bundle.model, tmp_path / "bare")


def test_a_changed_model_opens_with_its_edit(changed):
    bundle, folder = changed
    again = load(folder, "cpu", edit=power(2))
    assert torch.equal(again.model(IDS), bundle.model(IDS))
    assert again.model.get_submodule(ACTIVATION).calls == 7


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (None, f"{ACTIVATION} is replaced by Power.*--edit"),
        (halve_head, f"leaves {ACTIVATION} as it was"),
        (lambda model: model.set_submodule(ACTIVATION, nn.ReLU()), "makes no tensor"),
        (lambda model: (power(2)(model), setattr(model.decoder.norm, "eps", 1)), "as well"),
        (power(3), "other logits"),
    ],
)
def test_without_its_edit_it_is_refused(changed, edit, said):
    with pytest.raises(UserError, match=said):
        load(changed[1], "cpu", edit=edit)


def test_a_folder_runs_no_code_of_its_own(changed):
    _, folder = changed
    (folder / "edit.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="--edit"):
        load(folder)
    assert not (folder / "ran").exists()


def test_a_model_saved_under_a_patched_class_needs_that_patch(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layers.RMSNorm, "forward", lambda self, x: x.tanh() * self.weight)
        bundle = load(STOCK, "cpu")
        folder = save(bundle, tmp_path / "patched")
        assert torch.equal(load(folder, "cpu").model(IDS), bundle.model(IDS))
    with pytest.raises(UserError, match=r"patched RMSNorm\.forward"):
        load(folder)


def test_an_edit_of_the_weights_alone_is_not_made_twice(tmp_path):
    bundle = load(STOCK, "cpu", edit=halve_head)
    assert torch.equal(2 * bundle.model.head.weight, load(STOCK, "cpu").model.head.weight)
    folder = save(bundle, tmp_path / "halved")
    for edit in (None, halve_head):
        assert torch.equal(load(folder, "cpu", edit=edit).model(IDS), bundle.model(IDS))
    export(STOCK, "hf", tmp_path / "hf", edit=halve_head)
    assert torch.equal(load(tmp_path / "hf", "cpu").model(IDS), bundle.model(IDS))


def test_an_edit_of_a_bundle_changes_a_copy():
    bundle = load(STOCK, "cpu")
    assert not len(load(bundle, edit=delete_block).model.decoder.blocks)
    assert len(bundle.model.decoder.blocks) == 1


@pytest.mark.parametrize("to", ["hf", "gguf"])
@pytest.mark.parametrize(
    ("edit", "named"), [(power(2), ACTIVATION), (delete_block, "decoder.blocks.0 is removed")]
)
def test_export_refuses_a_changed_model_by_name(tmp_path, to, edit, named):
    bundle = load(STOCK, "cpu")
    edit(bundle.model)
    for model, more in [(bundle, {}), (STOCK, {"edit": edit}), (save(bundle, tmp_path / "m"), {})]:
        with pytest.raises(UserError, match=named):
            export(model, to, tmp_path / "out", **more)
    assert not (tmp_path / "out").exists()


def test_our_adapters_are_no_edit_and_are_merged(tmp_path):
    bundle = load(STOCK, "cpu")
    add_lora(bundle.model, 2)
    bundle.model.decoder.blocks[0].ffn.up.lora_b.data.normal_()
    export(bundle, "hf", tmp_path / "hf")
    for folder in (tmp_path / "hf", save(bundle, tmp_path / "ours")):
        assert_close(load(folder, "cpu").model(IDS), bundle.model(IDS), atol=1e-4, rtol=0)


class Ramped(nn.LazyLinear):
    """It makes its weights in its first pass, and a table whenever the input outgrows that."""

    def __init__(self, width):
        super().__init__(width)
        self.cls_to_become = None
        self.register_buffer("ramp", None, persistent=False)

    def forward(self, x):
        if self.ramp is None or len(self.ramp) < x.shape[1]:
            self.ramp = torch.arange(x.shape[1])[:, None].cos()
        return super().forward(x) * self.ramp[: x.shape[1]]


def test_tensors_that_a_module_makes_as_it_runs_do_not_keep_a_folder_shut(tmp_path):
    def edit(model):
        model.decoder.blocks[0].ffn = Ramped(model.config.d_model)

    bundle = load(STOCK, "cpu", edit=edit)
    assert_close(load(save(bundle, tmp_path / "m"), edit=edit).model(IDS), bundle.model(IDS))


def test_an_edit_may_return_a_part_of_the_model_but_no_other_one():
    frozen = load(STOCK, edit=lambda model: model.head.requires_grad_(False)).model
    assert not frozen.head.weight.requires_grad
    with pytest.raises(UserError, match="in place"):
        load(STOCK, edit=nn.Sequential)


def test_a_decorated_edit_is_known_by_its_own_code():
    assert digest_of(torch.no_grad()(halve_head)) == digest_of(halve_head)


def zero_row(model, row):
    model.head.weight[row] = 0


class ZeroRow:
    def __init__(self, row):
        self.row = row

    def __call__(self, model):
        zero_row(model, self.row)


def zero_by_key(options):
    return lambda model: zero_row(model, options["row"])


def zero_by_attribute(options):
    return lambda model: zero_row(model, options.row)


def zero_each(rows):
    return lambda model: zero_row(model, list(rows.values()))


@pytest.mark.parametrize(
    "make",
    [
        lambda row: partial(zero_row, row=row),
        lambda row: lambda model: zero_row(model, row),
        lambda row: lambda model, rows=(row,): zero_row(model, list(rows)),
        lambda row: eval("lambda model: zero_row(model, ROWS)", globals() | {"ROWS": [row]}),
        ZeroRow,
        lambda row: ZeroRow(row).__call__,
        lambda row: zero_by_key({"row": row}),
        lambda row: zero_by_attribute(Namespace(row=row)),
        lambda row: zero_each({0: row}),
    ],
)
def test_the_same_code_with_other_settings_is_another_edit(make, tmp_path):
    folder = save(load(STOCK, "cpu", edit=make(3)), tmp_path / "ablated")
    assert not load(folder, "cpu", edit=make(4)).model.head.weight[3:5].any()
    assert digest_of(make(3)) == digest_of(make(3))


def test_options_that_an_edit_does_not_read_leave_it_the_same_edit():
    assert digest_of(zero_by_key({"row": 3, "lr": 1})) == digest_of(zero_by_key({"row": 3}))


def test_an_edit_that_keeps_a_log_is_still_the_same_edit():
    seen, by_name, n_calls = [], {}, 0
    lists, state = {"seen": []}, Namespace(n=0)

    def edit(model):
        nonlocal n_calls
        n_calls += 1
        seen.append(model)
        by_name[n_calls] = model
        lists["seen"].append(model)
        state.n += 1

    before = digest_of(edit)
    edit(None)
    assert digest_of(edit) == before


def test_a_subclass_is_opened_by_an_edit_that_sets_the_class(tmp_path):
    class Doubled(Transformer):
        def forward(self, ids, **rest):
            return 2 * super().forward(ids, **rest)

    def edit(model):
        model.__class__ = Doubled

    folder = save(load(STOCK, "cpu", edit=edit), tmp_path / "doubled")
    assert_close(load(folder, "cpu", edit=edit).model(IDS), 2 * load(STOCK, "cpu").model(IDS))


@pytest.mark.parametrize("edit", [nn.ReLU, nn.ReLU(), json])
def test_what_is_no_edit_is_refused(edit):
    with pytest.raises(UserError, match="takes a function"):
        load(STOCK, "cpu", edit=edit)


def test_what_is_no_model_is_refused(tmp_path):
    model = load(STOCK, "cpu").model
    with pytest.raises(UserError, match="Transformer has no tokenizer"):
        export(model, "gguf", tmp_path / "out")
    with pytest.raises(UserError, match="type Sequential"):
        explain(nn.Sequential(model))


def test_weights_that_do_not_fit_changed_blocks_are_not_blamed_on_the_config(monkeypatch):
    for norm in (layers.RMSNorm, layers.LayerNorm):
        monkeypatch.setattr(norm, "__init__", lambda self, *_: nn.Module.__init__(self))
        monkeypatch.setattr(norm, "forward", lambda self, x: x)
    with pytest.raises(UserError, match="code of the blocks is changed"):
        load(STOCK, "cpu")
