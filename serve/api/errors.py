"""Error responses in the format of the OpenAI API."""

from collections.abc import Mapping

from marl.gateway.protocol import build_openai_error
from serve.http_server import AsciiJsonResponse

NO_RETRY_HEADERS = {"x-should-retry": "false"}
"""Without this header, OpenAI's clients retry a request twice after any 5xx status."""


class ApiError(Exception):
    """An error to send to the client, as the HTTP `response` or, once a stream has started, as the event `body`.

    `code` is a machine-readable identifier, and `param` names the invalid request parameter.
    """

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.body = build_openai_error(status, code, message, param)
        self.response = AsciiJsonResponse(self.body, status, headers)
