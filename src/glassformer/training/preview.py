"""What a run would learn from its data, worked out by the code that prepares a run.

Plain text needs no model, so its preview does not wait for torch to be imported.
"""

from collections.abc import Iterator

from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.corpus import PIECE, Piece
from glassformer.training.clock import Clock
from glassformer.training.contents import read_contents, read_validation_text, require_enough_text
from glassformer.training.events import Listener, Preparing
from glassformer.training.request import Held, Request
from glassformer.training.shown import N_SHOWN, Example, Survey


def survey(request: Request, held: Held, clock: Clock, listen: Listener) -> Survey:
    account = Account()
    origin = recipe = config = tokenizer = None
    if request.describes_model:
        from glassformer.training.origin import Origin
        from glassformer.training.preview_examples import given_model

        recipe, config, tokenizer = given_model(origin := Origin(request, held), account)
    found = read_contents(request.data, config.has_encoder if config else None, tokenizer, account)
    if not isinstance(found, Iterator):
        from glassformer.training.origin import Origin
        from glassformer.training.preview_examples import survey_examples

        origin = origin or Origin(request, held)
        return survey_examples(found, origin, recipe, config, tokenizer, clock, account)
    if recipe:
        recipe.require_kind("text")
    n_kept, shown = _survey_text(found, account, listen)
    if request.validation:
        for _ in read_validation_text(request.validation, tokenizer, account):
            pass  # only its account is wanted
    return Survey("text", n_kept, shown, dict(account.left_out), account.notes)


def _survey_text(
    pieces: Iterator[Piece], account: Account, listen: Listener
) -> tuple[int, list[Example]]:
    """The number of documents, and the first ones. Of a very long one, only its opening is kept."""
    shown: list[Example] = []
    n_documents = n_bytes = 0
    for piece in pieces:
        if len(shown) == n_documents < N_SHOWN:
            shown.append(Example("", ()))
        if n_documents < N_SHOWN and len(shown[-1].text) < 16 * PIECE:
            text = shown[-1].text + piece.text
            shown[-1] = Example(text, ((0, len(text)),), is_whole=piece.ends_document)
        n_documents += piece.ends_document
        n_bytes += len(piece.text.encode())
        listen(Preparing(Phrase("Reading"), n_bytes))
    account.note(
        Phrase("The text has {n_bytes:,} bytes, and all of it is scored.", n_bytes=n_bytes)
    )
    with account.noting_refusal():
        require_enough_text(n_bytes)
    return n_documents, shown
