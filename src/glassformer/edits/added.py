"""Which parameters a user has added. Under LoRA they have nothing to correct, and learn in full."""

from functools import wraps

from torch import Tensor

from glassformer.edits.apply import Edit
from glassformer.model.blank import blank_model
from glassformer.model.roles import roles
from glassformer.model.transformer import Transformer


def added_parameters(model: Transformer) -> set[str]:
    """The names of those that the stock model lacks, or that a user's own module holds."""
    return _apart_from(_stock_parameters(model), model)


def noting_added(edit: Edit, names: set[str]) -> Edit:
    """The same edit, which fills `names`. It also sees a new layer in a stock one's place."""

    @wraps(edit)
    def noting(model: Transformer) -> object:
        stock = _stock_parameters(model)
        returned = edit(model)
        names.update(_apart_from(stock, model))
        return returned

    return noting


def _stock_parameters(model: Transformer) -> set[Tensor]:
    names, role_of = dict(blank_model(model.config).named_parameters()), roles(model)
    return {
        parameter
        for name, parameter in model.named_parameters()
        if name in names and role_of[parameter] not in ("own", "own_linear")
    }


def _apart_from(stock: set[Tensor], model: Transformer) -> set[str]:
    return {name for name, parameter in model.named_parameters() if parameter not in stock}
