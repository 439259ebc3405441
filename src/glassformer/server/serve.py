"""Start and stop a server."""

import atexit
import errno
import socket
import threading
import time
import warnings
from contextvars import copy_context
from functools import lru_cache, partial
from html import escape
from pathlib import Path
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from glassformer.decode.rules import require
from glassformer.edits.apply import Edit
from glassformer.errors import UserError
from glassformer.explanation.subject import AnyModel
from glassformer.language import localizing, speaking
from glassformer.phrases import Phrase
from glassformer.server.defaults import HOST, PORT
from glassformer.server.guard import Guard
from glassformer.server.page import LivePage
from glassformer.server.protocol import Protocol
from glassformer.server.refusal import Refusal
from glassformer.server.served import ServedModel, open_served
from glassformer.server.worker import Worker
from glassformer.text.files import Notify


class Server:
    """It runs in the background until it is stopped, or Python ends. `with` stops it too."""

    def __init__(self, served: ServedModel, listener: socket.socket) -> None:
        self.name, self.port = served.name, listener.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"
        self._worker = Worker()
        app = Starlette(
            routes=[*LivePage(served, self._worker).routes, *Protocol(served, self._worker).routes],
            exception_handlers={
                UserError: _refuse,
                Exception: _refuse,
                HTTPException: _no_such_route,
            },
        )
        config = uvicorn.Config(
            Guard(app),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,  # its own would replace the caller's
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        self._http = uvicorn.Server(config)
        run = partial(copy_context().run, self._http.run, [listener])  # in the present language
        self._thread = threading.Thread(target=run, name="glassformer server", daemon=True)
        self._worker.thread.start()
        self._thread.start()
        atexit.register(self.stop)

    def wait(self) -> None:
        """Serve until Ctrl-C, or until another thread stops the server."""
        try:
            while self._thread.is_alive():
                time.sleep(0.2)  # on Windows, Ctrl-C would not end a `join`
        except KeyboardInterrupt:
            self.stop()

    def stop(self) -> None:
        """Requests that are under way get an error. Afterwards the port is free."""
        atexit.unregister(self.stop)
        self._worker.stop()
        self._http.should_exit = True
        self._thread.join()
        self._worker.thread.join(timeout=2)  # a pass through the model cannot be cut short

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"{self.name}: {self.url}"

    def _repr_html_(self) -> str:
        return f'{escape(self.name)}: <a href="{self.url}" target="_blank">{self.url}</a>'


def serve(
    model: AnyModel = "walkthrough",
    *,
    port: int = PORT,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    lang: str | None = None,
    note: Notify = warnings.warn,
) -> Server:
    """Serve the live page at `/` and OpenAI's protocol under `/v1`, to this machine only.

    It returns once the model is ready, so a script goes on to call `wait()`. Port 0 is any free
    one. What `load` returns is served as it is, and not copied: a later change to it shows.
    """
    with speaking(lang):
        listener = _listen(port)  # a port in use is refused before the model is loaded
        note_once = lru_cache(maxsize=64)(localizing(note, lang))
        try:
            return Server(open_served(model, device, quantize, edit, note_once), listener)
        except BaseException:
            listener.close()
            raise


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, require("port", port, 0, 65_535, whole=True)))
    except OSError as error:
        cause = Phrase("another program has it") if error.errno == errno.EADDRINUSE else error
        message = Phrase(
            "Port {port} cannot be used: {cause}. Choose another with --port; 0 is any free one.",
            port=port,
            cause=cause,
        )
        raise UserError(message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply may wait 40 ms
    return listener


async def _refuse(request: Request, error: Exception) -> Response:
    return Refusal.of(error).response()


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = Phrase(
        "There is no {method:.20} {path!r:.80}. This server has GET /v1/models, "
        "POST /v1/completions and POST /v1/chat/completions.",
        method=request.method,
        path=request.scope["path"],
    )
    return Refusal(message, code="unknown_url", status=error.status_code).response()
