"""Errors, in the shape that OpenAI's clients read."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from glassformer.errors import UserError
from glassformer.phrases import Phrase, localize


class Refusal(UserError):
    """`param` names the field at fault, and `code` is a word for programs."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, UserError):
            return error if isinstance(error, cls) else cls(str(error))
        logging.getLogger("glassformer").error("A request failed.", exc_info=error)
        kind = type(error).__name__
        message = Phrase("The server failed with {kind}. Its terminal has the details.", kind=kind)
        return cls(message, status=500)

    def to_dict(self) -> dict[str, Any]:
        message = localize(str(self)).encode(errors="backslashreplace").decode()
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.to_dict(), self.status)
