"""The fields of OpenAI's two requests, and their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema
from pydantic_core.core_schema import custom_error_schema

from glassformer.decode.sample import Sampling
from glassformer.phrases import Phrase
from glassformer.server.fields import Fields
from glassformer.server.refusal import Refusal
from glassformer.text.messages import Message

MAX_NEW_TOKENS = 131_072
MAX_N = 128
MAX_PROMPTS = 2_048
MAX_MESSAGES = 4_096
MAX_TOP_LOGPROBS = 100
MAX_STOPS, MAX_STOP_LENGTH = 64, 1_024


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """One text or one list of ids is a list of one prompt."""
    are_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if are_ids else _listed(value)


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_ONE_ERROR = GetPydanticSchema(  # in place of one for each member of the union
    lambda kind, schema_of: custom_error_schema(
        schema_of(kind), "prompt", custom_error_message="it should be a text or a list of token ids"
    )
)
Prompt = Annotated[str | Annotated[list[int], Field(min_length=1, fail_fast=True)], _ONE_ERROR]
NewTokens = Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class StreamOptions(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"include_obfuscation": (False,)}

    include_usage: bool = False


class GenerationRequest(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
    }

    model: str = ""  # any name means the one model that is served
    user: str = ""  # a label, which asks for nothing
    max_tokens: NewTokens | None = None
    temperature: float | None = Field(None, ge=0, le=1_000)
    top_p: float | None = Field(None, ge=0, le=1)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []  # noqa: RUF012
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    # OpenAI lacks these four, and other local servers have them under the same names.
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False

    def sampling(self) -> Sampling:
        return Sampling.among(vars(self))


class CompletionRequest(GenerationRequest):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationRequest.neutral,
        "best_of": (1,),
        "suffix": ("",),
    }

    prompt: Annotated[
        list[Prompt], Field(min_length=1, max_length=MAX_PROMPTS), BeforeValidator(_as_prompts)
    ]
    echo: bool = False
    logprobs: TopLogprobs | None = None


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ChatMessage(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str = ""
    reasoning_content: str = ""

    def for_template(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message | self.model_dump(exclude={"role", "content"}, exclude_defaults=True)


class TemplateSwitches(Fields):
    enable_thinking: bool | None = None


class ChatRequest(GenerationRequest):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationRequest.neutral,
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "store": (False,),
        "metadata": ({},),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: NewTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    safety_identifier: str = ""  # these two are the newer names of `user`
    prompt_cache_key: str = ""
    chat_template_kwargs: TemplateSwitches = Field(default_factory=TemplateSwitches)

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(Phrase("'top_logprobs' needs 'logprobs' to be true."), "top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            message = Phrase("'max_tokens' and 'max_completion_tokens' differ. Give one of them.")
            raise Refusal(message, "max_tokens")
        n_top = self.top_logprobs if self.logprobs else None
        limit = next(iter(limits), None)
        return Sampling.among(vars(self) | {"max_tokens": limit, "logprobs": n_top})
