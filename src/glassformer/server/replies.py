"""Pieces of choices -> OpenAI's replies, whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

from glassformer.decode.logprobs import Logprob
from glassformer.server.choices import Choice, Piece, Token
from glassformer.server.refusal import Refusal
from glassformer.server.requests import GenerationRequest

Json = dict[str, Any]

_FINISH_REASONS = {"end": "stop", "stop": "stop", "length": "length", None: None}


class CompletionReply:
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: GenerationRequest, choices: Sequence[Choice]) -> None:
        self.request, self.rows = request, [choice.row for choice in choices]
        self.has_logprobs = self.rows[0].plan.sampling.logprobs is not None
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.heading = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        wholes = [Piece(index) for index in range(len(self.rows))]
        for piece in pieces:
            wholes[piece.index].extend(piece)
        choices = [self._choice(whole, self.content(whole.text)) for whole in wholes]
        return self.heading | {
            "object": self.whole_kind,
            "choices": choices,
            "usage": self._usage(),
        }

    async def events(self, steps: AsyncIterable[list[Piece]]) -> AsyncIterator[str]:
        counts_tokens, begun = self.request.stream_options.include_usage, set()
        chunk = (
            self.heading | {"object": self.chunk_kind} | ({"usage": None} if counts_tokens else {})
        )
        try:
            async for pieces in steps:
                for piece in pieces:
                    content = self.delta(piece.text, is_first=piece.index not in begun)
                    begun.add(piece.index)
                    yield _event(chunk | {"choices": [self._choice(piece, content)]})
        except Refusal as refusal:  # the status has been sent
            yield _event(refusal.to_dict())
            return
        if counts_tokens:
            yield _event(chunk | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def content(self, text: str) -> Json:
        return {"text": text}

    def delta(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Token]) -> Json:
        def likeliest(token: Token) -> dict[str, float] | None:
            """With the token itself. Of two that are spelled alike, the likelier stays."""
            found: dict[str, float] = {}
            for entry in (*token.score.top_logprobs, token.score) if token.score else ():
                found.setdefault(_spelled(bytes(entry.bytes)), entry.logprob)
            return found or None

        return {
            "tokens": [_spelled(token.spelling) for token in tokens],
            "token_logprobs": [token.score and token.score.logprob for token in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": [token.offset for token in tokens],
        }

    def _choice(self, piece: Piece, content: Json) -> Json:
        return {
            "index": piece.index,
            **content,
            "logprobs": self.logprobs(piece.tokens) if self.has_logprobs else None,
            "finish_reason": _FINISH_REASONS[piece.ending],
        }

    def _usage(self) -> dict[str, int]:
        """A prompt counts once, however many choices it has."""
        read = sum(len(row.source or row.prompt) for row in self.rows[:: self.request.n])
        written = sum(len(row.new) for row in self.rows)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ChatReply(CompletionReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def delta(self, text: str, is_first: bool) -> Json:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}

    def logprobs(self, tokens: list[Token]) -> Json:
        def entry(score: Logprob) -> Json:
            return {"token": score.token, "bytes": score.bytes, "logprob": score.logprob}

        scores = [token.score for token in tokens if token.score]
        content = [entry(x) | {"top_logprobs": list(map(entry, x.top_logprobs))} for x in scores]
        return {"content": content, "refusal": None}


def _spelled(token: bytes) -> str:
    r"""A part of a character is written as "bytes:\xe4\xbb", which keeps such tokens apart."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _event(record: Json) -> str:
    return f"data: {json.dumps(record)}\n\n"  # in ASCII, since some readers end a line at U+2028
