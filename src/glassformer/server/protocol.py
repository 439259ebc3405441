"""OpenAI's routes, under /v1."""

import asyncio
import time
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from glassformer.server.choices import Choice, Piece, write
from glassformer.server.prompts import chat_rows, completion_rows
from glassformer.server.replies import ChatReply, CompletionReply
from glassformer.server.requests import ChatRequest, CompletionRequest
from glassformer.server.served import ServedModel
from glassformer.server.worker import Worker


class Protocol:
    def __init__(self, served: ServedModel, worker: Worker) -> None:
        self.served, self.worker = served, worker
        self.card = {
            "id": served.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "glassformer",
        }
        self.routes = [
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
        ]

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self.card]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self.card)

    async def complete(self, request: Request) -> Response:
        asked = await CompletionRequest.read(request)

        def start() -> list[Choice]:
            rows, decode = completion_rows(self.served, asked), self.served.bundle.tokenizer.decode
            texts = [x if isinstance(x, str) else decode(x) for x in asked.prompt]
            return [Choice(n, row, texts[n // asked.n], False) for n, row in enumerate(rows)]

        choices = await self.worker.call(start)
        reply = CompletionReply(self.served.name, asked, choices)
        return await self._answer(reply, write(self.served, choices, asked.echo, asked.stream))

    async def chat(self, request: Request) -> Response:
        asked = await ChatRequest.read(request)

        def start() -> list[Choice]:
            rows = chat_rows(self.served, asked)
            return [Choice(n, row, "", not row.source) for n, row in enumerate(rows)]

        choices = await self.worker.call(start)
        reply = ChatReply(self.served.name, asked, choices)
        return await self._answer(reply, write(self.served, choices, False, asked.stream))

    async def _answer(
        self, reply: CompletionReply, steps: Iterator[list[Piece] | None]
    ) -> Response:
        job = self.worker.queue(steps)
        if reply.request.stream:
            return StreamingResponse(reply.events(job), media_type="text/event-stream")
        pieces = [piece async for step in job for piece in step]
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(pieces)))
