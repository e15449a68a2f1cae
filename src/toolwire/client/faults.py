"""A request that failed: servers' errors sorted by their cause, in words that hold no secret."""

import json
import re
import time
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, Literal, TypeVar

import httpx2

from toolwire.client.http import BREAKS, TIMEOUTS, HttpRequest
from toolwire.core.conversation import Json
from toolwire.core.errors import LimitError, StreamError, ToolwireError
from toolwire.core.protocols.base import ReportedError, error_text

# Finding the secrets in a request, and redacting them from text.

_Json = TypeVar("_Json")

_SECRET_NAME = re.compile(
    r"(?<!cache.)key(?!word)|auth(?!or(?!i[sz]))|token(?!iz)|secret|cookie|passw|credential"
    r"|(?<![a-z])sig|signature",
    re.IGNORECASE,
)
# Dummy keys are no secrets, and hiding them would garble ordinary words. Most are short, like "EMPTY".
_SHORTEST_SECRET = 8
_STAND_INS = frozenset(
    {"", "none", "empty", "ollama", "dummy", "lm-studio", "not-needed", "placeholder", "sk-no-key-required"}
)
# The conversation and its schemas, where a field called "key" is data.
_CONTENT_FIELDS = frozenset(
    {"messages", "input", "system", "tools", "response_format", "text", "output_config"}
)


@lru_cache(maxsize=256)
def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_placeholder(key: str) -> bool:
    """Whether this is what people give to a server that needs no key."""
    return key.strip().lower() in _STAND_INS


def secrets_among(named: Iterable[tuple[str, Any]]) -> list[str]:
    """The secrets among headers, parameters or a body's fields, without a scheme such as "Bearer"."""
    found = (
        secret
        for field, value in named
        if field not in _CONTENT_FIELDS
        for name, text in _texts(field, value)
        if names_a_secret(name)
        for secret in _credentials(text)
    )
    return [secret for secret in found if len(secret) >= _SHORTEST_SECRET and secret not in _STAND_INS]


def hide(value: _Json, secrets: Iterable[str], mask: Callable[[str], str] = lambda _: "[key]") -> _Json:
    """A text or a JSON value without `secrets`, also where JSON or an address has escaped them."""
    for secret in secrets:
        value = _replaced(value, re.compile("".join(map(_spellings, secret))), mask(secret))
    return value


def may_hold_any(text: bytes, secrets: Iterable[str]) -> bool:
    """A quick test of whether `text` could hold a secret, even an escaped one.

    It looks for each secret's longest run of letters and digits, which escaping does not change.
    """
    runs = (max(re.findall("[A-Za-z0-9]+", secret), key=len, default="") for secret in secrets)
    return any(run.encode() in text for run in runs)


def _replaced(value: Any, secret: re.Pattern[str], mask: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _replaced(item, secret, mask) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, secret, mask) for item in value]
    return secret.sub(mask, value) if isinstance(value, str) else value


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _texts(str(inner), item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)


def _credentials(text: str) -> Iterator[str]:
    scheme, _, credentials = text.rpartition(" ")
    yield credentials
    if scheme == "Basic":
        with suppress(ValueError):
            yield b64decode(credentials).decode().partition(":")[2]


def _spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return rf"(?:\\?{re.escape(character)}|(?i:\\u{ord(character):04x}|%{ord(character):02x}))"


# A model call that failed, and the sorting of servers' errors by their cause.

FaultKind = Literal[
    "authentication",
    "permission",
    "credit",
    "not_found",
    "invalid_request",
    "no_tools",
    "too_large",
    "overflow",
    "rate_limit",
    "server",
    "connection",
    "timeout",
    "malformed",
    "incomplete",
    "limit",
    "unparsed_call",
]
_TEMPORARY = ("rate_limit", "server", "connection", "timeout", "malformed", "incomplete")
ADVICE: dict[FaultKind, str] = {
    "authentication": "Check the key, or pass api_key=.",
    "permission": "Check the account's access to this model.",
    "credit": "Check the account's credit.",
    "not_found": "Check the model's name against the server's /models, and the address (most end in /v1).",
    "no_tools": "Turn tools on at the server, or put them in the prompt with format=.",
    "too_large": "Send a shorter request, or lower max_tokens.",
    "overflow": "Shorten or summarise the history.",
    "rate_limit": "Wait, or raise max_retries.",
    "server": "Try again.",
    "timeout": "Try again, or raise timeout.",
}
_LONGEST_MESSAGE = 500


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_OVERFLOW = _words(
    r"context[ _](length|window|size|limit)|maximum context|context overflow|model token limit",
    r"(prompt|input) (is )?too long|input token count|range of input length|max_model_len",
    r"prompt exceeds max length|maximum (model|prompt) length|reduce the length",
    r"tokens in request more than|`inputs` tokens \+ `max_new_tokens`|too large for model with",
    r"(input|prompt) length.{0,40}exceed|longer than the (maximum|model)",
    r"exceeds? the (maximum )?(number of )?tokens",
)
# Ollama, vLLM, OpenRouter, llama-server.
_NO_TOOLS = _words(
    r"(does not|doesn't) support (tools|tool[ _](use|call)|function[ _]call)",
    r"(tools|tool[ _](use|calling)|function[ _]calling) (is|are) not (supported|enabled)",
    r"--enable-auto-tool-choice|--tool-call-parser|no endpoints found that support tool use|requires --jinja",
    r"unsupported param(eter)?:? '?tools\b|(does not|doesn't) support (native )?tool[ _]calling",
)
# Ollama and llama-server, about the reply of their own model.
_UNPARSED_CALL = _words(
    r"(error parsing|failed to parse|could not parse|unable to parse)( the)? (tool|function)[ _]?call",
    r"tool call parsing failed|failed to parse input at pos|xml syntax error",
)
# A proxy may give these another status. With a 400, the other wordings can be about the history.
_SURELY_UNPARSED_CALL = _words(
    r"error parsing tool call|tool call parsing failed|failed to parse input at pos"
)
_OUT_OF_MEMORY = _words(
    r"out of memory|more (system|gpu) memory|(unable|failed) to allocate|memory layout",
    r"cudamalloc|insufficient memory",
    r"(runner|server) process has terminated|failed to load|resource limitations",
)
_NO_MODEL = _words(r"model.{0,80}(not[ _]found|not exist)|(invalid|unknown|not a valid) model")
_BAD_KEY = _words(r"api[ _]key.{0,20}(not valid|invalid)|(invalid|incorrect)[ _]api[ _]key")
_NO_CREDIT = _words(
    r"insufficient[ _](quota|balance)|exceeded_current_quota|arrearage|credit balance is too low"
)
ABOUT_THE_REQUEST = _words(r"support|schema|grammar|unmarshal|template|at most|must be|invalid")
_REQUEST_ADVICE = (
    (_words(r"/v1/responses"), "Pass api='responses'."),
    (
        _words(r"\b(image|audio|video)|multi-?modal|mmproj"),
        "Send fewer or other media, or choose a model that reads them.",
    ),
    (
        _words(r"\beffort|_effort|\bthink(ing)?\b.{0,40}support|support think"),
        "Change thinking=, or leave it out.",
    ),
    (_words(r"max_?(completion_|output_?)?tokens"), "Change max_tokens."),
    (_words(r"\bstream(ing)?\b.{0,40}support|(support|to) stream"), "Pass streaming=False."),
    (_words(r"response_format"), "Use with_structured_output(method='function_calling')."),
    (
        _words(r"\b(temperature|top_p|top_k|seed|logprobs|(presence|frequency)_penalty)\b"),
        "Change that setting, or leave it out.",
    ),
    (
        _words(r"schema|parameters|tools\b"),
        "Check the tool's schema, or name the server's rules with provider=.",
    ),
    (
        _words(r"messages|role|reasoning_content|tool_call_id"),
        "If the server refuses the history, name its rules with provider=.",
    ),
)
_STATUS_OF_LABEL = {
    **dict.fromkeys(
        ("invalid_request", "invalid_prompt", "badrequest", "data_inspection", "content_filter"), 400
    ),
    "authentication": 401,
    "permission": 403,
    "not_found_error": 404,
    "rate_limit": 429,
    "overloaded": 529,
}
_KIND_OF_STATUS: dict[int | None, FaultKind] = {
    401: "authentication",
    402: "credit",
    403: "permission",
    404: "not_found",
    408: "timeout",
    409: "server",
    429: "rate_limit",
    498: "server",  # Groq has no capacity left.
    504: "timeout",
}
_MINIMAX_CODES: dict[str, FaultKind] = {
    **dict.fromkeys(("1004", "2049"), "authentication"),
    **dict.fromkeys(("1026", "1027", "2013"), "invalid_request"),
    "1002": "rate_limit",
    "1008": "credit",
}
# bigmodel.cn words its errors in Chinese, so its codes are read.
_KIND_OF_CODE: dict[str, FaultKind] = {
    "1113": "credit",
    "1261": "overflow",
    "tool_use_failed": "unparsed_call",
}
_KIND_AT_PROVIDER: dict[tuple[str, str], FaultKind] = {
    ("dashscope", "insufficient_quota"): "rate_limit",  # There it is a limit per minute.
}
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "mistral-correlation-id", "x-log-id")


class Fault(ToolwireError):
    """A model call that failed.

    Attributes:
        kind: The cause.
        status_code: The HTTP status, where the server gave one.
        code: The server's own code for the error.
        type: The server's own word for the kind of error. Apps written for OpenAI's SDK read it.
        request_id: The server's id for the request.
        retry_after: The seconds that the server asked to wait.
        detail: The server's whole error, without keys.
        cure: If the source knows how the next attempt may succeed: the options to add to it, perhaps none.
        is_retryable: The same request may succeed later.
    """

    status_code: int | None = None
    code: str | None = None
    type: str | None = None
    request_id: str | None = None
    retry_after: float | None = None
    detail: Any = None

    def __init__(self, message: str, kind: FaultKind = "server", cure: Json | None = None) -> None:
        super().__init__(message)
        self.cure = cure
        self.kind = kind
        self.is_retryable = kind in _TEMPORARY


def advised(kind: FaultKind, message: str) -> Fault:
    """A fault whose message ends in the advice for its kind."""
    return Fault(f"{message}. {ADVICE.get(kind, '')}".rstrip(), kind)


def reported(
    who: str,
    body: Any,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    provider: str = "",
) -> Fault:
    """The fault for an error that a server sent with `status`, or inside a stream. `body` holds no key."""
    error, headers = _innermost(body), headers or {}
    message = error_text(body)[:_LONGEST_MESSAGE].rstrip(". ")
    code = next((str(error[key]) for key in ("code", "status_code", "type") if error.get(key)), None)
    labels = f"{error.get('code')} {error.get('type')}".lower()
    known_status = status or _status_in(error, labels)
    kind = (
        _KIND_AT_PROVIDER.get((provider, str(code)))
        or (_MINIMAX_CODES if "status_msg" in error else _KIND_OF_CODE).get(str(code))
        or _kind(known_status, f"{labels} {message}")
    )
    opening = f"{who} answered {status}" if status else f"{who} reported an error in its stream"
    fault = advised(kind, f"{opening}: {message}")
    cure = next((advice for words, advice in _REQUEST_ADVICE if words.search(message)), None)
    # A 500 may come from a chat template that refuses the request, or from a server that is only busy.
    if cure and (kind == "invalid_request" or (kind == "server" and ABOUT_THE_REQUEST.search(message))):
        fault = Fault(f"{opening}: {message}. {cure}", kind)
    ids = (
        *map(headers.get, _REQUEST_ID_HEADERS),
        body.get("request_id") if isinstance(body, Mapping) else None,
    )
    fault.status_code, fault.code, fault.detail = known_status, code, body
    fault.type = str(error["type"]) if error.get("type") else None
    fault.request_id, fault.retry_after = next(filter(None, ids), None), _delay(headers, error)
    fault.is_retryable &= headers.get("x-should-retry") != "false"
    return fault


def is_out_of_memory(fault: Fault) -> bool:
    return fault.detail is not None and bool(_OUT_OF_MEMORY.search(error_text(fault.detail)))


def as_fault(error: Fault | StreamError | LimitError) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, LimitError):
        return Fault(str(error), "limit")
    if isinstance(error, ReportedError):
        return reported("The model", error.body)
    return Fault(str(error)[:_LONGEST_MESSAGE], "malformed")


def error_body(text: str) -> Any:
    """An error's JSON, or its text if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip() or "no details"


def unparsed_call(fault: Fault) -> tuple[str, str]:
    """The text of the call that a server could not parse, if it quotes that, and the server's reason."""
    reason = error_text(fault.detail)[:_LONGEST_MESSAGE]
    return str(
        _innermost(fault.detail).get("failed_generation") or ""
    ), f"the server could not read it: {reason}"


def _innermost(body: Any) -> Mapping[str, Any]:
    """The error object in `[{"error": {...}}]` (Gemini), `{"error": {...}}` or `{"base_resp": {...}}`."""
    body = body[0] if isinstance(body, list) and body else body
    if not isinstance(body, Mapping):
        return {}
    inner = body.get("error") or body.get("base_resp")
    return inner if isinstance(inner, Mapping) else body


def _status_in(error: Mapping[str, Any], labels: str) -> int | None:
    for key in ("code", "status", "status_code"):
        if re.fullmatch("[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    return next((status for label, status in _STATUS_OF_LABEL.items() if label in labels), None)


def _kind(status: int | None, text: str) -> FaultKind:
    is_servers = status is None or status >= 500
    if _NO_CREDIT.search(text):  # OpenAI says so with a 429, and waiting does not help.
        return "credit"
    if _NO_TOOLS.search(text) and not re.search(
        r"\bstream", text, re.IGNORECASE
    ):  # That is about the stream.
        return "no_tools"
    if status in _KIND_OF_STATUS:
        return _KIND_OF_STATUS[status]
    if _SURELY_UNPARSED_CALL.search(text) or (is_servers and _UNPARSED_CALL.search(text)):
        return "unparsed_call"
    if _OVERFLOW.search(text):
        return "overflow"
    if is_servers:
        return "server"
    if status == 413:
        return "too_large"
    if _BAD_KEY.search(text):
        return "authentication"
    return "not_found" if _NO_MODEL.search(text) else "invalid_request"


def _delay(headers: Mapping[str, str], error: Mapping[str, Any]) -> float | None:
    details = error.get("details")
    in_body = (
        (item.get("retryDelay") for item in details if isinstance(item, Mapping))
        if isinstance(details, list)
        else ()
    )
    stated = [(headers.get("retry-after-ms"), 0.001), (headers.get("retry-after"), 1)]
    for value, unit in [*stated, *((delay, 1) for delay in in_body)]:  # Gemini writes "38s".
        if number := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s?", str(value).strip()):
            return float(number[1]) * unit
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return None


class HttpFaults:
    """Turns what goes wrong in a request to one server into faults that hold no secret.

    The keys of the user's own clients are hidden too.
    """

    def __init__(self, address: str, provider: str, user_clients: Sequence[Any]) -> None:
        self._address, self._provider, self._user_clients = address, provider, user_clients

    def _hidden(self, value: Any, sent: HttpRequest, response: httpx2.Response | None) -> Any:
        """`value` with the request's secrets redacted, since a server's error may quote them.

        The headers are taken from the request as it was sent, which includes those that the client added.
        """
        headers = response.request.headers if response else sent.headers
        keys = (("key", getattr(client, "api_key", None)) for client in self._user_clients)
        return hide(
            value, secrets_among([*headers.items(), *sent.query.items(), *keys, *(sent.body or {}).items()])
        )

    def _who(self, sent: HttpRequest) -> str:
        return f"{self._address} (model {(sent.body or {}).get('model')!r})"

    def of_status(self, sent: HttpRequest, response: httpx2.Response, error: Any) -> Fault:
        if moved := response.headers.get("location"):
            error = f"it redirects to {moved}; give that as base_url"
        error = self._hidden(error, sent, response)
        return reported(self._who(sent), error, response.status_code, response.headers, self._provider)

    @contextmanager
    def raised(self, sent: HttpRequest, response: httpx2.Response | None) -> Iterator[None]:
        # Raised without their causes, which hold the request's headers and the server's own words.
        try:
            yield
        except ReportedError as error:
            hidden, headers = self._hidden(error.body, sent, response), response.headers if response else None
            raise reported(self._who(sent), hidden, None, headers, self._provider) from None
        except StreamError as error:
            raise StreamError(self._hidden(str(error), sent, response)) from None
        except TIMEOUTS:
            message = "The stream from {} stalled" if response else "{} did not answer in time"
            raise advised("timeout", message.format(self._address)) from None
        except BREAKS as error:
            message = (
                f"The connection to {self._address} broke in the middle of a reply ({error}). Try again."
                if response
                else f"Cannot reach {self._address} ({error}). Start the server, or check base_url."
            )
            raise Fault(self._hidden(message, sent, response), "connection") from None
        except UnicodeEncodeError as error:
            found = error.object[error.start : error.end][:8]
            message = f"The request holds {found!a}, which cannot be sent as {error.encoding}."
            raise Fault(message, "invalid_request") from None
