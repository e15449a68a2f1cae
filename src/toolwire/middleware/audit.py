"""Records every model and tool call."""

import json
import logging
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any, TextIO

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from toolwire.core.errors import UsageError
from toolwire.core.rules.asking import ASKED_AGAIN
from toolwire.middleware.messages import last_reply, stopped_short
from toolwire.middleware.model_runs import ModelRun, answering_run, watching_model_runs
from toolwire.middleware.screening import masked_by_screens
from toolwire.middleware.steps import BlockingCall, ModelWrapper, Steps, adrive, drive

_logger = logging.getLogger(__name__)
_DEFAULT_LOGGER = logging.getLogger("toolwire.audit")
# JSON leaves these as they are, but they end a line, steer a terminal or cannot be encoded.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_Record = dict[str, Any]


class Audit(ModelWrapper):
    """Records the time, tokens and outcome of each model and tool call, as one line of JSON.

    A model's record names the model that really answered. Each model that failed before it gets its own.

    Args:
        to: A logger, a file's path or an open text file. By default, the logger `toolwire.audit`.
        content: Also record arguments, results, the model's text and the text of errors.
    """

    def __init__(
        self, to: logging.Logger | str | os.PathLike[str] | TextIO | None = None, *, content: bool = False
    ) -> None:
        self._to = _writable(to) if isinstance(to, str | os.PathLike) else to or _DEFAULT_LOGGER
        self._content = content

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return drive(self._around_tool(request), handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return await adrive(self._around_tool(request), handler)

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        fields = (getattr(request.model, field, None) for field in ("model_name", "model", "model_id"))
        names = (request.model_settings.get("model"), *fields)
        name = next((name for name in names if name and isinstance(name, str)), type(request.model).__name__)
        record, started = self._begin(request, {"kind": "model", "name": name}), perf_counter()
        try:
            with watching_model_runs() as runs:
                response: ModelResponse[Any] = yield request
        except GeneratorExit:
            raise
        except BaseException as error:
            yield from self._write_failed(record, runs)
            if not any(run.error is error for run in runs):
                last = {"name": runs[-1].name} if runs else {}
                yield self._write_step(record | last, started, self._describe_error(error))
            raise
        yield from self._write_failed(record, runs)
        run = answering_run(runs, last_reply(response.result)[0])
        if run:
            record["name"] = run.name
        yield self._write_step(record, started, self._describe_reply(response))
        return response

    def _write_failed(self, record: _Record, runs: list[ModelRun]) -> Steps[None]:
        """A record for each model that failed, also if a retry or a fallback has answered for it."""
        for run in runs:
            if run.error:
                failed = {"name": run.name, "seconds": round(run.seconds, 6)}
                yield BlockingCall(self._write, record | failed | self._describe_error(run.error))

    def _around_tool(self, request: ToolCallRequest) -> Steps[Any]:
        call = request.tool_call
        subject: _Record = {"kind": "tool", "name": call["name"], "call_id": call["id"]}
        if self._content:
            subject["args"] = call["args"]
        record, started = self._begin(request, subject), perf_counter()
        try:
            result = yield request
        except GeneratorExit:
            raise
        except BaseException as error:
            yield self._write_step(record, started, self._describe_error(error))
            raise
        yield self._write_step(record, started, self._describe_result(result))
        return result

    def _begin(self, request: Any, subject: _Record) -> _Record:
        thread = getattr(getattr(request.runtime, "execution_info", None), "thread_id", None)
        record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "thread": thread, **subject}
        request_id = getattr(getattr(request.runtime, "context", None), "request_id", None)
        return record | {"request_id": request_id} if isinstance(request_id, str) else record

    def _write_step(self, record: _Record, started: float, outcome: _Record) -> BlockingCall:
        """The step that writes a call's record, with its duration and outcome."""
        return BlockingCall(self._write, record | {"seconds": round(perf_counter() - started, 6)} | outcome)

    def _describe_reply(self, response: ModelResponse[Any]) -> _Record:
        reply = last_reply(response.result)[0] or AIMessage("")
        replies = [message for message in response.result if isinstance(message, AIMessage)]
        fresh = [reply for reply in replies if not reply.response_metadata.get("cache_hit")]
        tries = [tried for reply in fresh for tried in reply.response_metadata.get(ASKED_AGAIN, ())]
        counts: list[Any] = [*tries, *(reply.usage_metadata or {} for reply in replies)]
        usages = [usage for usage in counts if "input_tokens" in usage]
        record: _Record = {
            "outcome": _outcome_of(reply),
            "input_tokens": sum(usage["input_tokens"] for usage in usages) if usages else None,
            "output_tokens": sum(usage["output_tokens"] for usage in usages) if usages else None,
            "cached": bool(reply.response_metadata.get("cache_hit")),
            "calls": [call["name"] for call in reply.tool_calls],
        }
        # A reason quotes the arguments, so without `content` only its cause is kept.
        tries = reply.response_metadata.get(ASKED_AGAIN, ())
        events = {
            "repairs": reply.response_metadata.get("repairs"),
            ASKED_AGAIN: [tried if self._content else {"cause": tried["cause"]} for tried in tries],
            "invalid_calls": [
                {"name": call["name"], **({"reason": call["error"]} if self._content else {})}
                for call in reply.invalid_tool_calls
            ],
        }
        record |= {name: value for name, value in events.items() if value}
        return record | {"text": masked_by_screens(str(reply.text))} if self._content else record

    def _describe_result(self, result: Any) -> _Record:
        if not isinstance(result, ToolMessage):
            return {"outcome": "ok"}
        record = {"outcome": "error" if result.status == "error" else "ok"}
        return record | {"text": str(result.text)} if self._content else record

    def _describe_error(self, error: BaseException) -> _Record:
        if not isinstance(error, Exception):
            error = error.__cause__ or error  # toolwire's wrapper chain wraps a pause in a BaseException
        if isinstance(error, GraphBubbleUp):
            return {"outcome": "paused" if isinstance(error, GraphInterrupt) else "ok"}
        if not isinstance(error, Exception):
            return {"outcome": "cancelled"}
        record = {"outcome": "error", "error": type(error).__name__}
        return record | {"text": str(error)} if self._content else record

    def _write(self, record: _Record) -> None:
        line = json.dumps(record, ensure_ascii=False, default=str, skipkeys=True)
        line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
        try:
            if isinstance(self._to, Path):
                with self._to.open("ab", buffering=0) as file:  # one write, so that workers can share it
                    file.write(f"{line}\n".encode())
            elif isinstance(self._to, logging.Logger | logging.LoggerAdapter):
                self._to.info("%s", line, extra={"audit": record})
            else:
                self._to.write(f"{line}\n")
                self._to.flush()
        except (OSError, ValueError):
            # The call has happened. Raising would lose its result, and a resume would repeat it.
            _logger.exception("Could not write the audit record %s", line)


def _outcome_of(reply: AIMessage) -> str:
    if reply.invalid_tool_calls:
        return "invalid_calls"
    if stopped_short(reply):
        return "cut_off"
    return "ok" if reply.tool_calls or reply.content else "empty"


def _writable(path: str | os.PathLike[str]) -> Path:
    file = Path(path).absolute()
    try:
        file.open("ab").close()
    except OSError as error:
        raise UsageError(f"Cannot write the audit log {file}: {error.strerror}.") from error
    return file
