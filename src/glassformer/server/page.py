"""The live page, and what its script asks for."""

from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Field
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from glassformer.api.cost import USUAL_SEQ, cost
from glassformer.api.explain import explain
from glassformer.api.heads import heads
from glassformer.config.model import ModelConfig
from glassformer.config.workload import Precision
from glassformer.costing.hardware import GPUS, USUAL_GPU
from glassformer.explanation.chapters import CHAPTERS
from glassformer.explanation.example import MAX_TOKENS, Continued
from glassformer.explanation.records import Trace
from glassformer.language import Language, as_language, speaking
from glassformer.render.cost.page import fragment
from glassformer.render.explain.page import page, page_json
from glassformer.server.fields import Fields
from glassformer.server.served import ServedModel
from glassformer.server.worker import Worker

MAX_TEXT = 100_000  # characters. The page shows the first MAX_TOKENS tokens, and says so
MAX_HEADS_OFF = 4_096
MAX_BATCH, MAX_SEQ = 2**10, 2**17

_GPU_NAMES = tuple(gpu.name for gpu in GPUS)  # any other name might measure this machine

Head = Annotated[str, Field(pattern=r"^((cross|encoder)\.)?[0-9]{1,4}\.[0-9]{1,4}$")]


class TraceRequest(Fields):
    text: str = Field(default="", max_length=MAX_TEXT)  # without one, the page's own sample
    target: str = Field(default="", max_length=MAX_TEXT)
    added: list[int] = Field(default=[], max_length=MAX_TOKENS)  # the ids that follow those
    off: list[Head] = Field(default=[], max_length=MAX_HEADS_OFF)
    chapter: Literal[(*CHAPTERS, "maps")] | None = None  # type: ignore[valid-type]
    lang: Language | None = None  # of an error


class CostRequest(Fields):
    batch: int = Field(ge=1, le=MAX_BATCH)
    seq: int = Field(ge=1, le=MAX_SEQ)
    precision: Precision
    gpu: Literal[_GPU_NAMES]  # type: ignore[valid-type]
    charts: bool = True
    lang: Language | None = None


class LivePage:
    def __init__(self, served: ServedModel, worker: Worker) -> None:
        self.served, self.worker, self.language = served, worker, as_language(None)
        self.routes = [
            Route("/", self.page),
            Route("/page/limits", self.limits),
            Route("/page/trace", self.trace, methods=["POST"]),
            Route("/page/cost", self.cost, methods=["POST"]),
        ]

    async def page(self, request: Request) -> Response:
        def make() -> str:
            return page(self._trace(TraceRequest()), self.language, live=["live"])

        return HTMLResponse(await self.worker.call(make), headers={"Cache-Control": "no-store"})

    async def limits(self, request: Request) -> Response:
        """What the page's controls may offer."""
        subject = await self.worker.call(lambda: self.served.subject)
        config = subject.cut.whole if subject.cut else subject.model.config
        context = min(config.context, MAX_SEQ)
        choices: dict[str, tuple[Any, Any]] = {  # each with the one to start from
            "batch": (_powers_of_two(1, MAX_BATCH), 1),
            "seq": (sorted({*_powers_of_two(16, MAX_SEQ), context}), min(context, USUAL_SEQ)),
            "precision": (get_args(Precision), "fp32"),
            "gpu": (_GPU_NAMES, USUAL_GPU.name),
        }
        longest = 0 if config.encoder_only else min(MAX_TOKENS, context)
        return JSONResponse({"cost": choices, "longest": longest})

    async def trace(self, request: Request) -> Response:
        asked = await TraceRequest.read(request)

        def make() -> str:
            with speaking(asked.lang):
                return page_json(self._trace(asked))

        return Response(await self.worker.call(make), media_type="application/json")

    async def cost(self, request: Request) -> Response:
        asked = await CostRequest.read(request)

        def make() -> str:
            subject, settings = self.served.subject, asked.model_dump(exclude={"charts", "lang"})
            with speaking(asked.lang) as language:
                if subject.cut:  # what the page follows is a smaller stand-in
                    report = cost(subject.cut.whole, edit=self.served.edit, **settings)
                else:
                    report = cost(subject.model, **settings)
                named = replace(report, name=self.served.name, arguments=self.served.arguments)
                return fragment(named, language, asked.charts)

        return JSONResponse({"html": await self.worker.call(make)})

    def _trace(self, asked: TraceRequest) -> Trace:
        subject, typed, target = self.served.subject, asked.text or None, asked.target or None
        text: Any = Continued(typed, asked.added) if asked.added else typed
        wanted = {asked.chapter, *_free_chapters(subject.model.config)}
        chapters = [name for name in CHAPTERS if name in wanted]
        # The server's language chooses the sample, which must not change with the reader's.
        trace = explain(
            subject, text, target, ablate=asked.off, lang=self.language, chapters=chapters
        )
        if asked.chapter == "maps":
            maps = heads(subject, text, target, ablate=asked.off, lang=self.language)
            trace = replace(trace, heads=maps)
        # That note points to --text, and here there is a field to type in.
        return replace(trace, notes=[note for note in trace.notes if note.key != "default_text"])


def _free_chapters(config: ModelConfig) -> list[str]:
    """These need no pass through the model. One that turns out empty gets no tab."""
    is_empty = {"growth": True, "beam": not config.has_encoder, "decoding": config.encoder_only}
    return ["tokenizing", *(name for name in is_empty if is_empty[name])]


def _powers_of_two(least: int, most: int) -> list[int]:
    return [2**power for power in range(least.bit_length() - 1, most.bit_length())]
