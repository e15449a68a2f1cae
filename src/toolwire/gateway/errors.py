"""A failure as a client is told of it, in that client's protocol."""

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

_COMPACT = "prompt is too long"
_LOWER_CAP = "input length and `max_tokens` exceed context limit"
# With room for fewer output tokens than this, Claude Code gives up instead of compacting its history.
_LEAST_ROOM = 4096
_NUMBER = r"(\d[\d,]{0,12})"
_LIMIT = re.compile(
    rf"(?:context (?:length|size|window|limit)|max_model_len|must be <=|tokens allowed|prompt length is)"
    rf"(?: is| of)?[ (=:]*{_NUMBER}",
    re.IGNORECASE,
)
# vLLM, SGLang, OpenAI, TGI, OpenRouter, llama-server and Gemini.
_INPUT = re.compile(
    rf"{_NUMBER} (?:tokens from the input|in the messages|in your prompt|input tokens|`inputs`|of \w+ input)"
    rf"|(?:input|request|token count) \({_NUMBER}|messages resulted in {_NUMBER}"
)


def worded(complaint: str, cap: object, estimate: int) -> str:
    """Ask for a lower cap if the prompt leaves room for a reply, and else for a shorter prompt.

    Args:
        cap: The client's cap on output tokens.
        estimate: The prompt's tokens, for a server that gives none or only a lower bound.
    """
    limit = _LIMIT.search(complaint)
    if _COMPACT in complaint or _LOWER_CAP in complaint:
        return complaint
    if not limit:
        return f"{_COMPACT}: {complaint}"
    most = _whole(limit[1])
    stated = sum(_whole("".join(found)) for found in _INPUT.findall(complaint))
    read = max(stated, estimate) if not stated or "at least" in complaint else stated
    if isinstance(cap, int) and read + _LEAST_ROOM <= most < read + cap:
        return f"{_LOWER_CAP}: {read} + {cap} > {most}. The server said: {complaint}"
    sizes = f"{read} tokens > {most} maximum. The server said: " if read > most else ""
    return f"{_COMPACT}: {sizes}{complaint}"


def _whole(number: str) -> int:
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
    """`kind` is a word for the log and the counters. It holds no content."""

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
    """`request` is the client's, and `model` the one that was asked."""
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
    problem = ErrorResponse(status or _STATUS_OF_KIND.get(fault.kind, 502), message, fault.kind, fault.code)
    if fault.kind == "overflow" and request:
        size = estimate(request.messages, request.tools)
        problem.status, problem.code = 400, OVERFLOW_CODE
        problem.message = worded(message, request.options.get("max_tokens"), size)
    if fault.kind == "authentication":  # With a 401, the caller would take its own key for the wrong one.
        problem.status, problem.code = 502, "upstream_authentication"
        problem.message = f"The gateway's own key for the server of {model!r} failed, not yours: {message}"
    if fault.retry_after is not None:
        problem.headers["retry-after"] = str(math.ceil(fault.retry_after))
        problem.headers["retry-after-ms"] = str(round(fault.retry_after * 1000))
    if not fault.is_retryable:
        problem.headers |= NO_RETRY
    return problem
