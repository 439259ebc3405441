"""A run that an earlier release began, whose rules for reading files were not today's.

A new digest then proves no change in the data, so the run's tokens are held against the files.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.parts import Part, Source
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.corpus import DOCUMENT_END
from glassformer.training.dataset import read_dataset
from glassformer.training.events import Listener, Note
from glassformer.training.examples import SPLITS, Examples
from glassformer.training.recipe import Recipe
from glassformer.training.request import Data, Request
from glassformer.training.tasks import TextTask, task_of
from glassformer.training.token_store import TokenStore

_WORD = re.compile(r"[^\W\d_]+")
_ESCAPE = re.compile(r"\\(?:u\w{4}|.)")
_N_SAMPLED = 2**16  # tokens


def has_changed(
    request: Request,
    recipe: Recipe,
    digest: str,
    tokenizer: Tokenizer,
    token_store: TokenStore,
    scratch: Path,
    listen: Listener,
) -> bool:
    """Whether the files plainly hold other data than the run began with."""
    task = task_of(recipe.kind)
    datas = [data for data in (request.data, request.validation) if data]
    for path in (path for data in datas for path in data.paths):
        if not path.exists():
            raise UserError("There is no file or folder {path}. Put it back to resume.", path=path)
    try:
        base = tokenizer if request.base else None
        fresh = read_dataset(request, recipe.model.has_encoder, base, scratch, lambda _: None)
    except UserError:
        fresh = None  # today's rules refuse some files that the earlier ones took
    if fresh and fresh.digest == digest:
        return False
    try:
        if isinstance(task, TextTask) and all(map(_is_running_text, datas)):
            account = Account()
            is_other = "".join(_digest_as_running_text(x, account) for x in datas) != digest
            is_other &= not account.notes  # an encoding may have been guessed otherwise
        else:
            is_other = _lacks_words(datas, _learned_words(recipe, tokenizer, token_store))
    except UserError:
        is_other = False  # a file that cannot be opened tells nothing
    if isinstance(fresh, Examples) and fresh.task.kind == task.kind and recipe.feed.data_share == 1:
        n_stored = sum(len(token_store.read(f"{split}.ids.lengths")) for split in SPLITS)
        # In each file, a first pair may have been taken for a header.
        n_headers = len(datas) if request.data.pairs else 0
        is_other |= sum(map(len, fresh.splits.values())) > n_stored + n_headers
    if not is_other:
        text = Phrase(
            "The files do not read as they did in the release that began this run. It "
            "goes on with the tokens that it saved. `train --preview` shows what a new "
            "run would learn."
        )
        listen(Note(text))
    return is_other


def _parts(data: Data) -> Iterator[Part]:
    return (part for path in data.paths for part in Source(path, data.encoding).parts)


def _is_running_text(data: Data) -> bool:
    return all(not part.in_folder and part.is_text(data.field) for part in _parts(data))


def _digest_as_running_text(data: Data, account: Account) -> str:
    digest = hashlib.sha256()
    for part in _parts(data):
        for chunk in part.read(account):
            digest.update(chunk.encode())
        digest.update(DOCUMENT_END)
    return digest.hexdigest()


def _learned_words(recipe: Recipe, tokenizer: Tokenizer, token_store: TokenStore) -> set[str]:
    tokens = token_store.read(task_of(recipe.kind).scored_tokens)
    marks = {*tokenizer.special_ids.values(), *tokenizer.end_ids}
    space = tokenizer.encode(" ")[:1]
    ids = [[x] if x >= 0 and x not in marks else space for x in tokens[:_N_SAMPLED].tolist()]
    return set(_WORD.findall(tokenizer.decode([x for row in ids for x in row])))


def _lacks_words(datas: list[Data], learned: set[str]) -> bool:
    """A few may be missing where the text was cut, or where a tokenizer changed it."""
    missing = set(learned)
    for part in (part for data in datas for part in _parts(data)):
        try:
            for item in part.read(Account()):
                if not isinstance(item, str):
                    item = _ESCAPE.sub(" ", json.dumps(item, ensure_ascii=False, default=str))
                missing.difference_update(_WORD.findall(item))
        except UserError:
            if not part.in_folder:  # a folder's pictures were never read
                raise
    return len(missing) > 2 + len(learned) // 5
