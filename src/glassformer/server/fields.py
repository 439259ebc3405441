"""A request's JSON -> a checked record. No field is ever ignored."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from glassformer.phrases import Phrase
from glassformer.server.refusal import Refusal


class Fields(BaseModel):
    """A null is the same as leaving its field out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that we do not support, each with the values at which it asks for nothing.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    async def read(cls, request: Request) -> Self:
        """In another thread, since a large one takes a second."""
        return await asyncio.to_thread(cls._parse, await request.body())

    @classmethod
    def _parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body)
        except ValueError as error:
            raise Refusal(_not_json(str(error))) from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)) from None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked = {k: x for k, x in given.items() if x not in (None, *cls.neutral.get(k, ()))}
        # One unknown field is reason enough, and a million would take long to report.
        unknown = [name for name in asked if name not in cls.model_fields]
        return {name: asked[name] for name in unknown[:1]} or asked


def _not_json(cause: str) -> str:
    if "recursion limit" in cause:
        return Phrase("The request is nested too deeply. The limit is 200 levels.")
    if "hex escape" in cause:
        return Phrase(
            "The request has half of a surrogate pair, which is no character ({cause}). "
            "Repair or remove it.",
            cause=cause,
        )
    return Phrase("The request is not JSON in UTF-8: {cause}.", cause=cause)


def _refusal(faults: list[ErrorDetails]) -> Refusal:
    fault = next((x for x in faults if x["type"] == "extra_forbidden"), faults[0])
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in fault["loc"])[1:]
    if not fault["loc"]:
        return Refusal(Phrase("The request must be a JSON object."))
    if fault["type"] == "extra_forbidden":
        message = Phrase("This server does not support {name!r}. Leave it out.", name=path)
        return Refusal(message, path, "unsupported_parameter")
    if fault["type"] == "missing":
        message = Phrase("The request needs {name!r}.", name=path)
        return Refusal(message, path, "missing_required_parameter")
    message = Phrase(
        "{name!r} cannot be {value!r:.60}: {cause}.",
        name=path,
        value=fault["input"],
        cause=_expectation(fault),
    )
    return Refusal(message, path, "invalid_value")


def _expectation(fault: ErrorDetails) -> str:
    """The common ones are our own phrases, since pydantic has only English."""
    match fault.get("ctx", fault["type"]):
        case {"ge": least}:
            return Phrase("it should be at least {least}", least=least)
        case {"le": most}:
            return Phrase("it should be at most {most}", most=most)
        case {"min_length": 1}:
            return Phrase("it should not be empty")
        case {"max_length": most}:
            return Phrase("its length should be at most {most}", most=most)
        case {"expected": choices}:
            return Phrase("it should be one of {choices}", choices=choices.replace(" or ", ", "))
        case "int_type":
            return Phrase("it should be a whole number")
        case "float_type":
            return Phrase("it should be a number")
        case "bool_type":
            return Phrase("it should be true or false")
        case "string_type":
            return Phrase("it should be a text")
        case "list_type":
            return Phrase("it should be a list")
        case "model_type":
            return Phrase("it should be a JSON object")
    return fault["msg"].replace("Input", "it", 1)
