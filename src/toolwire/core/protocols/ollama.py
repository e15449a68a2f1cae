"""Ollama's own protocol, `/api/chat`. Unlike its `/v1`, it can size the context and refuse to truncate."""

from toolwire.core.conversation import (
    Json,
    Media,
    Message,
    Opaque,
    Request,
    Text,
    Thinking,
    ToolCall,
    to_json,
)
from toolwire.core.deltas import CallEnd, CallPiece, Delta, KeptSize, TextPiece, ThinkingPiece
from toolwire.core.errors import UsageError
from toolwire.core.finish import ended_normally
from toolwire.core.protocols.base import (
    Decoder,
    Protocol,
    ReportedError,
    as_text,
    call_id,
    read_usage,
    token_cap,
)
from toolwire.core.providers import Provider
from toolwire.core.tools import tool_dict

# The settings that go into `options`. Ollama ignores them anywhere else.
_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "num_ctx", "num_predict"),
    *("frequency_penalty", "presence_penalty", "repeat_penalty", "repeat_last_n", "num_keep"),
    *("num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict"),
    # Older releases have these too.
    *("mirostat", "mirostat_eta", "mirostat_tau", "tfs_z", "penalize_newline"),
    *("numa", "low_vram", "f16_kv", "use_mlock"),
)
_UNSENT = ("parallel_tool_calls", "stream_options", "tool_choice", "user")
_LEVELS = {"none": False, "minimal": "low", "xhigh": "high"}


def encode(request: Request, provider: Provider) -> Json:
    body = {name: value for name, value in request.options.items() if name not in _UNSENT}
    options = {name: body.pop(name) for name in _OPTIONS if name in body}
    if (cap := token_cap(body)) is not None:
        options["num_predict"] = cap
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    body["options"] = options | (body.get("options") or {})
    reasoning = body.pop("reasoning", None)  # A switch or a level to ChatOllama, and a dict to OpenAI.
    reasoning = reasoning.get("effort") if isinstance(reasoning, dict) else reasoning
    asked = (body.pop("think", None), reasoning, body.pop("reasoning_effort", None))
    if (think := next((each for each in asked if each is not None), None)) is not None:
        # gpt-oss, which always thinks, has no level above "high".
        body["think"] = "high" if think == "max" and provider.always_thinks else _LEVELS.get(think, think)
    wanted = body.pop("response_format", None) or {}
    if wanted.get("type") in ("json_schema", "json_object"):
        body.setdefault("format", wanted.get("json_schema", {}).get("schema") or "json")
    body["messages"] = encode_messages(request.messages, provider)
    if request.tools:
        body["tools"] = list(map(tool_dict, request.tools))
    # Without these, Ollama drops old messages, and then old tokens, and answers as if it had read them.
    return {"truncate": False, "shift": False, **body}


def encode_messages(messages: list[Message], provider: Provider) -> list[Json]:
    turns, names = [], {}
    for message in messages:
        role, parts = "system" if message.role == "developer" else message.role, message.parts
        if len(parts) == 1 and type(only := parts[0]) is Text:
            turn: Json = {"role": role, "content": only.text}
        else:
            turn = {"role": role, **_fields(message, provider)}
            for call in turn.get("tool_calls", ()):
                names[call["id"]] = call["function"]["name"]
        if role == "tool":
            turn["tool_call_id"], turn["tool_name"] = message.call_id, names.get(message.call_id, "")
        turns.append(turn)
    return turns


def _fields(message: Message, provider: Provider) -> Json:
    texts: list[str] = []
    fields: Json = {}
    for part in message.parts:
        if type(part) is Text:
            texts.append(part.text)
        elif isinstance(part, ToolCall):
            calls = fields.setdefault("tool_calls", [])
            function = {"index": len(calls), "name": part.name, "arguments": part.args}
            calls.append({"id": part.id, "function": function})
        elif type(part) is Thinking and provider.reasoning_field:
            fields["thinking"] = fields.get("thinking", "") + part.text
        elif type(part) is Media:
            fields.setdefault("images", []).append(_data(part, message.position))
        elif type(part) is Opaque and message.role != "assistant":
            raise UsageError(f"Message {message.position}: Ollama has no part {part.value.get('type')!r}.")
    return {"content": ("\n" if message.as_list else "").join(texts), **fields}


def _data(media: Media, position: int) -> str:
    if media.kind in ("image", "audio") and (inline := media.inline()):
        return inline[1]
    raise UsageError(f"Message {position}: Ollama takes only images and sounds, given as base64 data.")


class OllamaDecoder(Decoder):
    """Each line is one event, and a call comes whole."""

    def __init__(self) -> None:
        super().__init__()
        self.ending.signals_finish = True
        self._calls = 0

    def decode(self, event: Json) -> list[Delta]:
        if "error" in event:
            raise ReportedError(event)
        message = event.get("message") or {}
        deltas: list[Delta] = []
        if thinking := message.get("thinking"):
            deltas.append(ThinkingPiece(as_text(thinking)))
        if content := message.get("content"):
            deltas.append(TextPiece(as_text(content)))
        if calls := message.get("tool_calls"):
            deltas += map(self._call, calls)
        if tokens := event.get("logprobs"):
            self.ending.metadata.setdefault("logprobs", {"content": []})["content"] += tokens
            deltas.append(KeptSize(len(repr(tokens))))
        if event.get("done") is True:
            self._note_end(event)
        return deltas

    def end(self, saw_done: bool) -> list[Delta]:
        # Some of Ollama's parsers complete a call that max_tokens has cut off (ollama#17564).
        if self._calls and not ended_normally(self.ending.finish_reason):
            return [CallEnd(self._calls - 1, problem="the call may be cut off"), self.ending]
        return [self.ending]

    def _call(self, entry: Json) -> CallPiece:
        function, index = entry["function"], self._calls
        self._calls += 1
        arguments = function.get("arguments")
        text = arguments if isinstance(arguments, str) else to_json({} if arguments is None else arguments)
        return CallPiece(index, text, call_id(entry.get("id")), as_text(function.get("name")), opens=True)

    def _note_end(self, event: Json) -> None:
        ending, reason = self.ending, as_text(event.get("done_reason")) or "stop"
        ending.finish_reason = "tool_calls" if reason == "stop" and self._calls else reason
        ending.model, ending.has_completion, self.is_over = as_text(event.get("model")), True, True
        counts = {
            "prompt_tokens": event.get("prompt_eval_count"),
            "completion_tokens": event.get("eval_count"),
        }
        read_usage(ending, counts)


def _starts(event: Json) -> bool:
    return isinstance(event.get("done"), bool) and isinstance(event.get("message"), dict)


OLLAMA = Protocol(
    "ollama",
    "/api/chat",
    encode,
    OllamaDecoder,
    _starts,
    uncarried=("logit_bias",),
    media_kinds=("image", "audio"),
    rules=lambda _: {"tool_choices": (), "thinking_words": "effort", "opaque_fields": (), "truncates": False},
    is_at_root=True,
    translates_extra_body=True,
    sizes_context=True,
    missing_statuses=(401, 403, 404, 405, 501),  # A proxy may let only /v1 through.
)
