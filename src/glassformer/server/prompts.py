"""A request -> the rows to decode, as `generate` and `chat` would start them."""

from collections.abc import Sequence

from glassformer.decode.conversation import chat_plan
from glassformer.decode.generate import Continuation, DecodingPlan, encode_prompts, rows_of
from glassformer.phrases import Joined, Phrase
from glassformer.server.refusal import Refusal
from glassformer.server.requests import ChatRequest, CompletionRequest
from glassformer.server.served import ServedModel
from glassformer.text.chat_encoding import encode_conversations
from glassformer.text.messages import Conversation

MAX_TOKENS_IN_ALL = 2**20  # read and written, for all of a request's choices
MAX_LOGPROBS = 2**20  # in one answer
MAX_CHARACTERS_A_TOKEN = 64  # a longer prompt is refused unread, since tokenizing it takes seconds


def completion_rows(served: ServedModel, request: CompletionRequest) -> list[Continuation]:
    plan = DecodingPlan(served.bundle, request.sampling(), served.note)
    if request.echo and plan.config.has_encoder:
        message = Phrase("A translator does not continue its prompt. Leave out 'echo'.")
        raise Refusal(message, "echo", "unsupported_parameter")
    prompts = [_ids_of(plan, prompt, "prompt") for prompt in request.prompt]
    return _rows(plan, prompts, request.n, request.echo)


def chat_rows(served: ServedModel, request: ChatRequest) -> list[Continuation]:
    messages = [message.for_template() for message in request.messages]
    asked = Conversation(messages, request.chat_template_kwargs.model_dump(exclude_none=True))
    if served.bundle.model.config.has_encoder:
        plan = DecodingPlan(served.bundle, request.sampling(), served.note)
        return _rows(plan, [_ids_of(plan, _source_in(asked, served), "messages")], request.n)
    plan = chat_plan(served.bundle, request.sampling(), served.note)
    _require_readable(plan, sum(len(x) for each in messages for x in each.values()), "messages")
    can_think = "enable_thinking" in (plan.tokenizer.chat_template or "")
    if request.chat_template_kwargs.enable_thinking and not can_think:
        message = Phrase("This model's chat template has no 'enable_thinking'. Leave it out.")
        raise Refusal(message, "chat_template_kwargs", "unsupported_parameter")
    [encoded] = encode_conversations(plan.tokenizer, [asked], prompt=True)
    # A template leaves out earlier reasoning on purpose.
    if dropped := sorted(encoded.dropped.keys() - {"reasoning"}):
        message = Phrase(
            "This model's chat template would leave out the {parts}. Send the request without.",
            parts=Joined(", ", dropped),
        )
        raise Refusal(message, "messages")
    return _rows(plan, [_ids_of(plan, encoded.ids, "messages")], request.n)


def _source_in(asked: Conversation, served: ServedModel) -> str:
    *earlier, last = asked.messages
    if last["role"] != "user" or asked.variables or any(x["role"] == "system" for x in earlier):
        message = Phrase(
            "A translator takes no instructions. Send no system message, and end with the "
            "user's text."
        )
        raise Refusal(message, "messages")
    if earlier:
        served.note(Phrase("A translator reads only the last message of a conversation."))
    return last["content"]


def _ids_of(plan: DecodingPlan, prompt: str | list[int], field: str) -> list[int]:
    config = plan.config
    if isinstance(prompt, str):
        _require_readable(plan, len(prompt), field)
        [prompt] = encode_prompts(plan, [prompt])
    if len(prompt) > config.context:
        message = Phrase(
            "The prompt has {n:,} tokens, and this model reads at most {context:,}. Shorten it.",
            n=len(prompt),
            context=config.context,
        )
        raise Refusal(message, field, "context_length_exceeded")
    size = config.source_vocab_size or config.vocab_size
    if (token := next((token for token in prompt if not 0 <= token < size), None)) is not None:
        message = Phrase(
            "There is no token {token!s:.30}. This model's ids go from 0 to {last}.",
            token=token,
            last=size - 1,
        )
        raise Refusal(message, field, "invalid_value")
    return prompt


def _require_readable(plan: DecodingPlan, n_characters: int, field: str) -> None:
    if n_characters > MAX_CHARACTERS_A_TOKEN * plan.config.context:
        message = Phrase(
            "The prompt has {n:,} characters, and this model reads at most {context:,} tokens. "
            "Shorten it.",
            n=n_characters,
            context=plan.config.context,
        )
        raise Refusal(message, field, "context_length_exceeded")


def _rows(
    plan: DecodingPlan, prompts: Sequence[list[int]], n: int, echo: bool = False
) -> list[Continuation]:
    n_read, n_written = n * sum(map(len, prompts)), n * len(prompts) * plan.max_tokens
    if n_read + n_written > MAX_TOKENS_IN_ALL:
        message = Phrase(
            "This request may read and write {n:,} tokens, and the limit is {limit:,}. "
            "Lower 'max_tokens' or 'n', or send fewer prompts.",
            n=n_read + n_written,
            limit=MAX_TOKENS_IN_ALL,
        )
        raise Refusal(message, "max_tokens", "request_too_large")
    n_top, n_scored = plan.sampling.logprobs, n_written + (n_read if echo else 0)
    if n_top is not None and n_scored * (1 + n_top) > MAX_LOGPROBS:
        message = Phrase(
            "The answer may hold {n:,} log-probabilities, and the limit is {limit:,}. "
            "Ask for fewer, or lower 'max_tokens'.",
            n=n_scored * (1 + n_top),
            limit=MAX_LOGPROBS,
        )
        raise Refusal(message, "logprobs", "request_too_large")
    return rows_of(plan, [prompt for prompt in prompts for _ in range(n)])
