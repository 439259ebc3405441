"""MODEL -> a model with its weights and its tokenizer."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from glassformer.config.model import ModelConfig
from glassformer.edits.apply import Applied, Edit, apply_edit, as_edit, require_runs
from glassformer.edits.copying import copy_of
from glassformer.edits.cores import use_edited_core
from glassformer.edits.digest import digest_of
from glassformer.edits.probe import Findings, probe
from glassformer.errors import UserError
from glassformer.model.devices import has_fast_bf16, pick_device
from glassformer.model.transformer import Transformer
from glassformer.store import folder, hugging_face
from glassformer.store.adapted import merged_files, open_as_stored
from glassformer.store.assemble import assemble
from glassformer.store.bundle import Bundle
from glassformer.store.edited import open_changed, read_edit_record
from glassformer.store.locate import Location, locate
from glassformer.store.tensors import open_weights
from glassformer.text.tokenizer import Tokenizer


def load(
    model: str | Path | Bundle,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    edit: Edit | str | Path | None = None,
) -> Bundle:
    """Open a trained model, ready for inference. A bundle is returned as it is.

    Unless `dtype` says otherwise, it computes in bf16 on a GPU that can, and else in fp32.
    `edit` is a function that changes the model, or a file that has one. Of a bundle, it changes
    a copy. A folder that was saved from a changed model needs the edit that made it.
    """
    if isinstance(model, Bundle):
        if edit is None:
            return model
        network = copy_of(model.model)
        return replace(model, model=network, edit=_change(network, as_edit(edit)))
    if not isinstance(model, str | PathLike):
        raise UserError(
            "A {kind} has no tokenizer. Give a model folder, a Hub name, or what glassformer.load "
            "returns.",
            kind=type(model).__name__,
        )
    device = pick_device(device)
    if dtype is None:
        dtype = torch.bfloat16 if device.type == "cuda" and has_fast_bf16(device) else torch.float32
    location = locate_trained(model)
    network, applied = load_edited(location, device, dtype, edit=edit)
    return Bundle(network, *load_companions(location, network.config), applied)


def locate_trained(model: str | Path) -> Location:
    location = locate(model)
    location.config()  # one that cannot run is refused for that, and before any download
    if location.repository and location.repository.renew_if_withdrawn():
        return locate_trained(model)
    if location.folder is None and location.repository is None:
        raise UserError(
            "{name} is a shape with no weights. Give a model folder or a Hub name, or train one "
            "with `glassformer train FILE --model {name} --out DIR`.",
            name=location.name,
        )
    return location


def load_model(
    location: Location,
    device: torch.device,
    dtype: torch.dtype | None,
    config: ModelConfig | None = None,
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Transformer:
    """The weights alone, in the stock blocks. With no dtype, they stay as they are stored.

    An adapter is merged in. `config` stands in for the model's own, as it does when fine-tuning
    changes the dropout.
    """
    if location.departures:
        raise location.needs_edit()
    config = config or location.config()
    try:
        if location.is_adapted:
            files, family = merged_files(open_as_stored(location, config)), None
            dtype = dtype or torch.float32  # since 16 bits would round much of the adapter away
        else:
            files = open_weights(location)
            family = location.family
        model = assemble(config, family, files, device, dtype, convert)
    except UserError as error:
        if probe(config) == Findings():
            raise
        raise UserError(
            f"{error} Or the cause is that the code of the blocks is changed, while "
            f"{location.name} was saved from the stock ones. Then train anew, or undo the change."
        ) from error
    use_edited_core(model)
    return model


def load_edited(
    location: Location,
    device: torch.device,
    dtype: torch.dtype | None,
    config: ModelConfig | None = None,
    edit: Edit | str | Path | None = None,
    seed: int = 0,
) -> tuple[Transformer, Applied | None]:
    """Like `load_model`, and changed by `edit`, whose random numbers follow `seed`."""
    function = None if edit is None else as_edit(edit)
    if location.departures:
        model, applied = open_changed(location, config or location.config(), function)
        return model.to(device, dtype), applied
    model, record = load_model(location, device, dtype, config), read_edit_record(location)
    if function is None:
        return model, record.applied
    if digest_of(function) != record.digest:
        return model, _change(model, function, seed)
    # This edit set weights before they were trained and saved. Its values must not replace them.
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    applied, now = _change(model, function, record.seed), model.state_dict()
    for name in saved.keys() & now.keys():
        if now[name].shape == saved[name].shape:
            now[name].copy_(saved[name])
    return model, applied


def _change(model: Transformer, edit: Edit, seed: int = 0) -> Applied:
    applied = apply_edit(model, edit, seed)
    require_runs(model)
    return applied


def load_companions(location: Location, config: ModelConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the decoding defaults."""
    if location.is_hugging_face:
        tokenizer, generation = hugging_face.read_companions(location, config)
    else:
        tokenizer, generation = folder.read_companions(location)
    # A model may have more rows than there are tokens. It may lack only spare special tokens.
    beyond = set(range(config.vocab_size, tokenizer.vocab_size))
    roles = (tokenizer.start_id, *tokenizer.end_ids)
    if beyond and not beyond <= tokenizer.backend.get_added_tokens_decoder().keys():
        raise UserError(
            f"The tokenizer of {location.name} has {tokenizer.vocab_size:,} tokens, and its model "
            f"only {config.vocab_size:,}. Use the tokenizer that was saved with the model."
        )
    if not all(0 <= index < config.vocab_size for index in roles):
        raise UserError(f"The start or end token of {location.name} is outside its vocabulary.")
    return tokenizer, generation
