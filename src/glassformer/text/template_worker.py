"""Renders chat templates, in a process of its own: one JSON line in, one JSON line out.

A template comes from a stranger. Jinja's sandbox keeps it from running code, but not from taking
all the time or memory that there is. Only a separate process can be held to both.
"""

import contextlib
import faulthandler
import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY = 2**30
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """{% generation %} marks the answers for transformers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Reads `message.role` at once. Jinja would first try it as an attribute, and fail slowly."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """With the options and names that templates written for transformers rely on."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return sandbox.from_string(source)


def _answer(template: str, variables: dict[str, Any], room: int) -> str | dict[str, str]:
    try:
        text = _compile(template).render(variables)
    except MemoryError:
        return {"error": "it takes too much memory"}
    except Exception as error:
        return {"error": f"{error!s:.300}"}
    if len(text) > room and len(text) > (limit := room + 2 * len(json.dumps(variables))):
        return {"error": f"it writes more than {limit:,} characters"}
    return text


def serve() -> None:
    with contextlib.suppress(ImportError, ValueError):  # Windows and macOS have no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        reply = [_answer(request["template"], job, request["room"]) for job in request["jobs"]]
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
