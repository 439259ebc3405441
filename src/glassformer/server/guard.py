"""What holds for every request: who may ask, how much, and for how long."""

import asyncio
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glassformer.phrases import Phrase
from glassformer.server.refusal import Refusal

MAX_BODY_BYTES = 8 * 2**20
PATIENCE_SECONDS = 60.0  # with a client that has stopped sending, or reading

# Any port, since a tunnel may lead here from another.
_THIS_MACHINE = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)


class Guard:
    """Hands on a request once it is whole, and cancels its task when the client hangs up."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            _require_own_site(request.headers)
            body = await _read_body(request)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), PATIENCE_SECONDS)

        async def watch() -> None:
            await receive()  # after the body, the only message is that the client has gone
            answering.cancel()

        answering = asyncio.ensure_future(self.app(scope, unread.get, send_in_time))
        watching = asyncio.ensure_future(watch())
        answering.add_done_callback(lambda _: watching.cancel())
        with suppress(asyncio.CancelledError, TimeoutError):
            await answering
        return None


def _require_own_site(headers: Headers) -> None:
    """Any web page can make a browser call a local port, or point a name of its own at it."""
    host = headers.get("host", "")
    if not _THIS_MACHINE.fullmatch(host):
        message = Phrase("Call this server 127.0.0.1 or localhost, not {host!r:.80}.", host=host)
        raise Refusal(message, code="foreign_host", status=403)
    own = f"http://{host}".lower()
    # A browser names no origin for a picture or a frame, but it does say that one is foreign.
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_embedded = is_foreign and headers.get("sec-fetch-dest") != "document"
    if (origin := headers.get("origin", "null" if is_embedded else own)).lower() != own:
        message = Phrase(
            "A page from {origin!r:.80} may not use this server. Only its own page may.",
            origin=origin,
        )
        raise Refusal(message, code="foreign_origin", status=403)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    _require_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _require_size(len(body))
    except TimeoutError:
        message = Phrase("The request did not arrive whole in {n:g} seconds.", n=PATIENCE_SECONDS)
        raise Refusal(message, status=408) from None
    return bytes(body)


def _require_size(n_bytes: int) -> None:
    if n_bytes > MAX_BODY_BYTES:
        message = Phrase("A request may have {n:,} bytes at most. Send less.", n=MAX_BODY_BYTES)
        raise Refusal(message, code="request_too_large", status=413)
