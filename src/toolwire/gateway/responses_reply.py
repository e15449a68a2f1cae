"""A reply of OpenAI's Responses, from the server's side."""

import time
from typing import Any

from toolwire.core.conversation import Json, Message, ToolCall, to_json
from toolwire.gateway.incoming import picked
from toolwire.gateway.problems import OVERFLOW_CODE, Problem
from toolwire.gateway.writer import DONE, Writer, arguments_text, new_id, openai_usage

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_OF_STATUS = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}
# A response repeats its request's settings. Open Responses requires each, so these stand for any left out.
_SETTINGS: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("temperature", "top_p"), 1),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "truncation": "disabled",
    "service_tier": "default",
    "metadata": {},
}


class ResponsesWriter(Writer):
    def ping(self) -> None:
        """An event, since Codex's idle timer does not count comments."""
        self._event("in_progress", response=self._response("in_progress"))

    def fail(self, problem: Problem) -> None:
        # OpenAI's SDK raises for the first, and Codex reads the second.
        error = problem.error()
        self._emit({**error, "type": "error", "error": error, "sequence_number": self._sequence})
        self._sequence += 1
        self._event("failed", response={**self._response("failed"), "error": _in_a_response(problem)})
        self._pending.append(DONE)

    def streams_problem(self, problem: Problem) -> bool:
        """To Codex a 400 is only a wrong request. It compacts after `response.failed` with this code."""
        return self._is_streamed and problem.code == OVERFLOW_CODE

    def _start(self) -> None:
        self._id, self._created_at = new_id("resp"), int(time.time())
        self._sequence = 0
        self._items: list[Json] = []
        self._open_kind = ""
        self._pieces: list[str] = []
        self._follows_thinking = False
        self._next_message: Json = {}
        self._settings = _settings_of(self.incoming.body)
        self._event("created", response=self._response("in_progress"))
        self.ping()

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "completed_at": int(time.time()) if status == "completed" else None,
            "usage": None,
            **self._settings,
        }

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _item_event(self, kind: str, **fields: Any) -> None:
        self._event(kind, output_index=len(self._items) - 1, item_id=self._items[-1].get("id"), **fields)

    def _open(self, item: Json) -> None:
        self._close()
        self._event("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        self._open_kind = item["type"]

    def _close(self, whole: Json | None = None) -> None:
        """`whole` has the fields that the open item ends with."""
        if not self._open_kind:
            return
        item, text = self._items[-1], "".join(self._pieces)
        if self._open_kind == "message" and self._pieces:
            part = {
                "type": "output_text",
                "text": text,
                "annotations": item.pop("annotations", []),
                "logprobs": [],
            }
            self._item_event("output_text.done", content_index=0, text=text, logprobs=[])
            self._item_event("content_part.done", content_index=0, part=part)
            item.update(content=[part], status="completed")
        elif self._pieces:
            part = {"type": "summary_text", "text": text}
            self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
            self._item_event("reasoning_summary_part.done", summary_index=0, part=part)
            item["summary"] = [part]
        item.update({**(whole or {}), "id": item.get("id")})
        self._event("output_item.done", output_index=len(self._items) - 1, item=item)
        self._open_kind, self._pieces = "", []

    def _text(self, text: str, native: Json | None = None) -> None:
        if self._open_kind != "message" or native:
            message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "in_progress"}
            self._open({**message, "content": [], **(native or self._next_message)})
            self._next_message = {}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._item_event("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        self._item_event("output_text.delta", content_index=0, delta=text, logprobs=[])

    def _thinking(self, text: str) -> None:
        if self._open_kind != "reasoning":
            self._open({"type": "reasoning", "id": new_id("rs"), "summary": []})
        if not self._pieces:
            self._item_event(
                "reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""}
            )
            text = text.removeprefix("\n\n") if self._follows_thinking else text
        self._follows_thinking = True
        self._pieces.append(text)
        self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _native(self, fields: Json, *, is_whole: bool) -> None:
        if fields["type"] == "annotations":
            if self._open_kind == "message":
                self._items[-1]["annotations"] = fields["annotations"]
            return
        if fields["type"] == "message":
            self._close()
            self._next_message = picked(fields, ("id", "phase"))
        elif fields["type"] != "reasoning":
            self._open(dict(fields))
        elif not is_whole or self._open_kind != "reasoning":
            self._open({"type": "reasoning", "id": fields.get("id") or new_id("rs"), "summary": []})
        if is_whole:
            self._close(fields)

    def _call(self, call: ToolCall) -> None:
        origin = self.incoming.tool_origins.get(call.name) or {"type": "function", "name": call.name}
        if origin["type"] == "tool_search":
            search = {
                "type": "tool_search_call",
                "id": new_id("tsc"),
                "call_id": call.id,
                "execution": "client",
            }
            self._open({**search, "arguments": call.args, "status": "in_progress"})
            self._close({"status": "completed"})
            return
        if origin["type"] == "custom":
            kind, key, events = "custom_tool_call", "input", "custom_tool_call_input"
            text = given if isinstance(given := call.args.get("input", ""), str) else to_json(given)
            item_id = new_id("ctc")
        else:
            kind, key, events, text = (
                "function_call",
                "arguments",
                "function_call_arguments",
                arguments_text(call),
            )
            item_id = call.provider_fields.get("item_id") or new_id("fc")
        self._open(
            {**origin, "type": kind, "id": item_id, "call_id": call.id, key: "", "status": "in_progress"}
        )
        self._item_event(f"{events}.delta", delta=text)
        self._item_event(f"{events}.done", name=origin["name"], **{key: text})
        self._close({key: text, "status": "completed"})

    def _envelope(self, text: str) -> None:
        self._open({"type": "reasoning", "id": new_id("rs"), "summary": []})
        self._close({"encrypted_content": text})

    def _refusal(self, text: str) -> None:
        message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "in_progress"}
        part = {"type": "refusal", "refusal": text}
        self._open({**message, "content": []})
        self._item_event("content_part.added", content_index=0, part={**part, "refusal": ""})
        self._item_event("refusal.delta", content_index=0, delta=text)
        self._item_event("refusal.done", content_index=0, refusal=text)
        self._item_event("content_part.done", content_index=0, part=part)
        self._close({"content": [part], "status": "completed"})

    def _end(self, reply: Message, meaning: str, is_native: bool) -> Json:
        if refusal := reply.provider_fields.get("refusal"):
            self._refusal(refusal)
        status = "incomplete" if meaning in _INCOMPLETE else "completed"
        self._close({"status": status} if self._open_kind == "message" else None)
        usage = openai_usage(reply, is_native, "input_tokens", "output_tokens")
        response = {
            **self._response(status),
            "output": self._items,
            "usage": usage,
            "tools": _functions_of(self.incoming.body),  # They are long, so only the last event has them.
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": _INCOMPLETE[meaning]}
        self._event(status, response=response)
        self._pending.append(DONE)
        return response


def _in_a_response(problem: Problem) -> Json:
    """OpenAI's SDK knows only a few codes here. It lacks the one for a full context, on which Codex acts."""
    if problem.code == OVERFLOW_CODE:
        return problem.error()
    code = _CODE_OF_STATUS.get(problem.status, "server_error")
    return {**problem.error(), "code": code}


def _settings_of(body: Json) -> Json:
    settings = _SETTINGS | picked(body, _SETTINGS)
    text, reasoning = body.get("text") or {}, body.get("reasoning")
    format = text.get("format") or {"type": "text"}
    if format["type"] == "json_schema":
        format = {"name": "output", "description": None, "strict": False, "schema": None} | picked(
            format, format
        )
    if isinstance(choice := settings["tool_choice"], dict) and choice.get("type") == "allowed_tools":
        settings["tool_choice"] = {"mode": "auto", **choice}
    return settings | {
        "text": {**picked(text, text), "format": format},
        "reasoning": {"effort": None, "summary": None, **reasoning} if reasoning else None,
        "tools": [],
        "store": False,
        "background": False,
    }


def _functions_of(body: Json) -> list[Json]:
    unset = dict.fromkeys(("description", "parameters", "strict"))
    return [unset | tool for tool in body.get("tools") or () if tool["type"] == "function"]
