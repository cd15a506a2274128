"""Errors in the form of OpenAI's API."""

from typing import Any

from starlette.responses import JSONResponse

RETRY_SECONDS = 2


class ApiError(Exception):
    """A request fails. Its message goes to the client, so it must say nothing of this machine."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_SECONDS)}}
        return JSONResponse(self.body, self.status, headers.get(self.status))
