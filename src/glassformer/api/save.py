"""Write a model that is held in memory to a folder."""

from pathlib import Path

from glassformer.errors import UserError
from glassformer.store.bundle import Bundle
from glassformer.store.files import is_unused, require_utf8_name
from glassformer.store.folder import save_folder


def save(bundle: Bundle, folder: str | Path, *, overwrite: bool = False) -> Path:
    """The opposite of `load`. A changed model's folder opens only with an edit that remakes it."""
    if not isinstance(bundle, Bundle):
        kind = type(bundle).__name__
        raise UserError(f"save takes a model with its tokenizer, as load returns, not a {kind}.")
    path = Path(folder).expanduser()
    require_utf8_name(path)
    if path.is_file():
        raise UserError("{path} is a file. Give a folder, or a new name.", path=path)
    if path.exists() and not (overwrite or is_unused(path)):
        raise UserError("{path} is not empty. Give a new name, or pass overwrite=True.", path=path)
    save_folder(bundle, path)
    return path
