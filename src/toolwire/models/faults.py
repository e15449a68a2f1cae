"""Faults as members of LangChain's `ModelError` family, whose `is_retryable` its middleware reads."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core import exceptions as langchain

from toolwire.errors import LimitError, StreamError, ToolwireError
from toolwire.wire.chunks import ReportedError, error_text

_LONGEST_MESSAGE = 500
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum context|context overflow|model token limit"
    r"|(prompt|input) (is )?too long|input token count|range of input length|max_model_len"
    r"|prompt exceeds max length|maximum model length|reduce the length",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"model.{0,80}(not[ _]found|not exist)|(invalid|unknown|not a valid) model", re.IGNORECASE
)
_BAD_KEY = re.compile(
    r"api[ _]key.{0,20}(not valid|invalid)|(invalid|incorrect)[ _]api[ _]key", re.IGNORECASE
)
_NO_CREDIT = re.compile(r"insufficient[ _](quota|balance)|exceeded_current_quota", re.IGNORECASE)
_STATUS_OF_TYPE = {
    "invalid_request": 400,
    "badrequest": 400,
    "data_inspection": 400,
    "content_filter": 400,
    "authentication": 401,
    "permission": 403,
    "rate_limit": 429,
}


class Fault(ToolwireError, langchain.ModelError):
    """A model call that failed.

    Attributes:
        status_code: The HTTP status, where the server gave one.
    """

    status_code: int | None = None
    # A stream that broke, as opposed to a request that the SDK has already retried.
    in_stream = False
    # The text of a call that the server itself could not read (Groq).
    failed_generation: str | None = None


class AuthenticationFault(Fault, langchain.ModelAuthenticationError):
    advice = "Check the key, or pass api_key=."


class PermissionFault(Fault, langchain.ModelPermissionDeniedError):
    advice = "Check the account's credit and its access to this model."


class NotFoundFault(Fault, langchain.ModelNotFoundError):
    advice = "Check the model's name against the server's /models, and the address (most end in /v1)."


class InvalidRequestFault(Fault, langchain.ModelInvalidRequestError):
    advice = "If the server refuses the history, name its rules with provider=."


class OverflowFault(Fault, langchain.ContextOverflowError):
    advice = "Shorten or summarise the history."


class RateLimitFault(Fault, langchain.ModelRateLimitError):
    advice = "Wait, or raise max_retries."


class ServerFault(Fault, langchain.ModelAPIError):
    advice = "Try again."


class ConnectionFault(Fault, langchain.ModelConnectionError):
    pass


class TimeoutFault(Fault, langchain.ModelTimeoutError):
    advice = "Try again, or raise timeout."


class MalformedFault(ServerFault, StreamError):
    pass


class IncompleteFault(Fault, StreamError, langchain.IncompleteStreamError):
    pass


class LimitFault(Fault, LimitError):
    pass


class NoCallFault(Fault):
    """A forced choice that had to be asked for in words was not obeyed."""


_BY_STATUS: dict[int, type[Fault]] = {
    401: AuthenticationFault,
    402: PermissionFault,
    403: PermissionFault,
    404: NotFoundFault,
    408: TimeoutFault,
    409: ServerFault,
    429: RateLimitFault,
    504: TimeoutFault,
}


def refusal(who: str, status: int | None, body: Any, redact: Callable[[str], str]) -> Fault:
    """The fault for an error that a server reported, with its status or inside a stream."""
    details = body if isinstance(body, Mapping) else {}
    message = redact(error_text(body))[:_LONGEST_MESSAGE].rstrip(". ")
    labels = f"{details.get('code')} {details.get('type')}".lower()
    known_status = status or _status_in(details, labels)
    kind = _kind(known_status, f"{labels} {message}")
    opening = f"{who} answered {status}" if status else f"{who} reported an error in its stream"
    fault = kind(f"{opening}: {message}. {getattr(kind, 'advice', '')}".rstrip())
    fault.status_code = known_status
    if isinstance(details.get("failed_generation"), str) and "tool_use_failed" in labels:
        fault.failed_generation = details["failed_generation"]
    return fault


def from_parser(error: StreamError | LimitError, redact: Callable[[str], str]) -> Fault:
    if isinstance(error, LimitError):
        return LimitFault(str(error))
    if isinstance(error, ReportedError):
        fault = refusal("The model", None, error.body, redact)
    else:
        fault = MalformedFault(redact(str(error))[:_LONGEST_MESSAGE])
    fault.in_stream = True
    return fault


def _status_in(details: Mapping[str, Any], labels: str) -> int | None:
    for key in ("code", "status", "status_code"):
        if re.fullmatch("[45][0-9][0-9]", str(details.get(key))):
            return int(details[key])
    return next((status for label, status in _STATUS_OF_TYPE.items() if label in labels), None)


def _kind(status: int | None, text: str) -> type[Fault]:
    if _NO_CREDIT.search(text):  # OpenAI says so with a 429, and waiting does not help.
        return PermissionFault
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if _OVERFLOW.search(text):
        return OverflowFault
    if status is None or status >= 500:
        return ServerFault
    if _BAD_KEY.search(text):
        return AuthenticationFault
    return NotFoundFault if _NO_MODEL.search(text) else InvalidRequestFault
