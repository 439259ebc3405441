"""Write a command's page or report. It replaces no file but an earlier one of its kind."""

from pathlib import Path

from glassformer.errors import UserError
from glassformer.store.files import replacing


def page_path(path: str | Path, signature: str) -> Path:
    """`path`, unless a page would destroy something there. Pages hold `signature` near the top."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise UserError("{path} is a folder. Name a file in it.", path=path)
    if path.exists() and not (path.is_file() and _is_replaceable(path, signature)):
        raise UserError(
            "{path} exists and was not written by this command. Choose another name.", path=path
        )
    return path


def write_page(path: str | Path, html: str, signature: str) -> Path:
    path = page_path(path, signature)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(html.encode(errors="replace"))
    return path


def _is_replaceable(path: Path, signature: str) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or signature.encode() in start
