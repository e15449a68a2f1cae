"""Turns an exception into the error response that a client gets, in that client's protocol."""

import math
import re
from dataclasses import dataclass, field

from langchain.agents.middleware import PIIDetectionError

from toolwire.client.faults import Fault
from toolwire.core.conversation import Api, Json, Request
from toolwire.core.errors import HistoryError, InvalidToolCallsError, LimitError, ToolwireError, UsageError
from toolwire.core.history.tokens import estimate
from toolwire.core.protocols.base import error_text

# Context overflow errors. Claude Code recognises one by its wording, and Codex by its code.

OVERFLOW_CODE = "context_length_exceeded"

_PROMPT_TOO_LONG = "prompt is too long"
_CAP_TOO_HIGH = "input length and `max_tokens` exceed context limit"
# With room for fewer output tokens than this, Claude Code gives up instead of compacting its history.
_MIN_OUTPUT_TOKENS = 4096
_NUMBER = r"(\d[\d,]{0,12})"
# The context size in a server's error, as in "maximum context length is 8192 tokens".
_LIMIT = re.compile(
    rf"(?:context (?:length|size|window|limit)|max_model_len|must be <=|tokens allowed|prompt length is)"
    rf"(?: is| of)?[ (=:]*{_NUMBER}",
    re.IGNORECASE,
)
# The prompt's size in a server's error, as in "9000 in the messages". These are the wordings of
# vLLM, SGLang, OpenAI, TGI, OpenRouter, llama-server and Gemini.
_INPUT = re.compile(
    rf"{_NUMBER} (?:tokens from the input|in the messages|in your prompt|input tokens|`inputs`|of \w+ input)"
    rf"|(?:input|request|token count) \({_NUMBER}|messages resulted in {_NUMBER}"
)


def _overflow_message(server_message: str, max_tokens: object, estimated_tokens: int) -> str:
    """Reword a server's context overflow error as Anthropic would, so that Claude Code acts on it.

    It asks for a lower `max_tokens` if the prompt leaves room for a reply, and else for a shorter prompt.

    Args:
        max_tokens: The client's cap on output tokens.
        estimated_tokens: The prompt's size, for a server that reports none or only a lower bound.
    """
    if _PROMPT_TOO_LONG in server_message or _CAP_TOO_HIGH in server_message:
        return server_message
    match = _LIMIT.search(server_message)
    if not match:
        return f"{_PROMPT_TOO_LONG}: {server_message}"
    limit = _parse_int(match[1])
    prompt_tokens = sum(_parse_int("".join(groups)) for groups in _INPUT.findall(server_message))
    if not prompt_tokens or "at least" in server_message:
        prompt_tokens = max(prompt_tokens, estimated_tokens)
    if (
        isinstance(max_tokens, int)
        and prompt_tokens + _MIN_OUTPUT_TOKENS <= limit < prompt_tokens + max_tokens
    ):
        return f"{_CAP_TOO_HIGH}: {prompt_tokens} + {max_tokens} > {limit}. The server said: {server_message}"
    sizes = f"{prompt_tokens} tokens > {limit} maximum. The server said: " if prompt_tokens > limit else ""
    return f"{_PROMPT_TOO_LONG}: {sizes}{server_message}"


def _parse_int(number: str) -> int:
    return int(number.replace(",", ""))


_STATUS_OF_KIND = {
    **dict.fromkeys(("overflow", "invalid_request", "no_tools"), 400),
    "credit": 402,
    "not_found": 404,
    "rate_limit": 429,
    "timeout": 504,
}
_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_LONGEST_MESSAGE = 2000
NO_RETRY = {"x-should-retry": "false"}
"""The gateway has asked again itself, and an SDK's own retries would multiply that."""


@dataclass
class ErrorResponse(Exception):
    """An error to send to the client.

    `kind` labels it in the log and the metrics, so it must hold nothing of the request's content.
    """

    status: int
    message: str
    kind: str
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def error(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        text = self.message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        return {"type": kind, "message": text, "code": self.code or self.kind, "param": None}

    def document(self, api: Api) -> Json:
        return {"type": "error", "error": self.error()} if api == "messages" else {"error": self.error()}


def as_error_response(error: Exception, request: Request | None = None, model: str = "") -> ErrorResponse:
    """The response for any exception. `request` is the client's, and `model` the one that was asked."""
    if isinstance(error, ErrorResponse):
        return error
    if isinstance(error, Fault):
        return _from_fault(error, request, model)
    if isinstance(error, InvalidToolCallsError):
        return ErrorResponse(502, str(error), "invalid_calls", headers=NO_RETRY)
    if isinstance(error, (UsageError, HistoryError, LimitError, PIIDetectionError)):
        return ErrorResponse(400, str(error), "bad_request")
    if isinstance(error, ToolwireError):  # Middleware has stopped the run, as `LoopGuard` does.
        return ErrorResponse(400, str(error), "stopped")
    return ErrorResponse(
        500, f"The gateway or its middleware failed with {type(error).__name__}.", "internal"
    )


def _from_fault(fault: Fault, request: Request | None, model: str) -> ErrorResponse:
    status = fault.status_code if (fault.status_code or 0) >= 400 else None
    message = str(fault) if fault.detail is None else error_text(fault.detail)
    response = ErrorResponse(status or _STATUS_OF_KIND.get(fault.kind, 502), message, fault.kind, fault.code)
    if fault.kind == "overflow" and request:
        size = estimate(request.messages, request.tools)
        response.status, response.code = 400, OVERFLOW_CODE
        response.message = _overflow_message(message, request.options.get("max_tokens"), size)
    if fault.kind == "authentication":  # With a 401, the caller would take its own key for the wrong one.
        response.status, response.code = 502, "upstream_authentication"
        response.message = f"The gateway's own key for the server of {model!r} failed, not yours: {message}"
    if fault.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(fault.retry_after))
        response.headers["retry-after-ms"] = str(round(fault.retry_after * 1000))
    if not fault.is_retryable:
        response.headers |= NO_RETRY
    return response
