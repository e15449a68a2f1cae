"""A recording's exchanges as turns: what the model was asked, what it replied, and how that went."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from toolwire.client.request import is_call_schema
from toolwire.core.conversation import InvalidToolCall, Json, Media, Message, Request, Text, ToolCall, to_json
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.core.history.reading import read_history
from toolwire.core.history.repair import unsigned
from toolwire.core.protocols.base import token_cap
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.rules.asking import AskingPolicy, is_feedback, judge
from toolwire.core.tools import read_choice, read_tools
from toolwire.recording.file import Recorded
from toolwire.recording.replies import ReplyReader

Outcome = Literal["clean", "repaired", "asked_again", "failed"]

# The settings that change what a right reply is. Any other belongs to the recorded model alone.
_CARRIED_OPTIONS = ("temperature", "top_p", "stop", "parallel_tool_calls")
_CHOICE_TYPES = ("function", "tool", "auto", "any", "none")
# Turns wait here for their next try. The oldest is taken for failed once there are this many.
_MOST_OPEN_TURNS = 2000


def request_in(body: Json) -> Request:
    """What a request body of any of the four protocols asks."""
    system = body.get("system") or body.get("instructions")
    given = body.get("messages") or body.get("input") or []
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else map(_as_message, given)
    messages = read_history(
        [*([{"role": "system", "content": system}] if system else ()), *filter(None, turns)]
    )
    tools = read_tools(body.get("tools"))
    for tool in tools:
        if tool.fields == {"strict": False}:  # toolwire adds that for Responses.
            tool.fields = None
    choice = body.get("tool_choice")
    is_of_servers_tool = isinstance(choice, dict) and choice.get("type") not in _CHOICE_TYPES
    return Request(
        _with_calls_joined(list(map(_without_servers_fields, messages))),
        tools,
        None if is_of_servers_tool or not tools else read_choice(choice, tools),
        _options_in(body),
    )


def _as_message(item: Json) -> Json | None:
    """An item of Responses, or a turn of Ollama's, as a message. None for any other item."""
    if item.get("type") == "function_call":
        return {"role": "assistant", "tool_calls": [{**item, "id": item["call_id"]}]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    if item.get("images") and item["role"] != "assistant":  # Ollama finds out the type by itself.
        pictures = ({"type": "image", "base64": data, "mime_type": "image/png"} for data in item["images"])
        return {**item, "images": None, "content": [{"type": "text", "text": item["content"]}, *pictures]}
    return item if "role" in item else None


def _without_servers_fields(message: Message) -> Message:
    """The message without signatures and provider fields, which only the recorded server understands."""
    for call in message.calls:
        call.provider_fields = {}
    return replace(unsigned(message), provider_fields={})


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Merge the calls of one reply into one message. Responses has a separate item for each."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant" and message.calls:
            joined[-1] = replace(joined[-1], parts=joined[-1].parts + message.parts)
        else:
            joined.append(message)
    return joined


def _options_in(body: Json) -> Json:
    given = {**body, **(body.get("options") or {})}
    options = {name: given[name] for name in _CARRIED_OPTIONS if given.get(name) is not None}
    if cap := token_cap(dict(given)) or given.get("num_predict"):
        options["max_tokens"] = cap
    if body.get("response_format") and not is_call_schema(body):
        options["response_format"] = body["response_format"]
    return options


def asked_in(exchange: Recorded, place: str) -> Request:
    """What the program asked, before toolwire fitted it to the server. `place` is named in errors."""
    try:
        sent = request_in(exchange.request)
        return replace(request_in(exchange.asked), options=sent.options) if exchange.asked else sent
    except (ToolwireError, *MISSHAPEN) as error:
        raise UsageError(f"{place}: its request cannot be read ({error}).") from None


def first_try_of(messages: list[Message]) -> list[Message]:
    """A history without the discarded replies and the feedback that asking again has added to its end."""
    end = len(messages)
    while end and messages[end - 1].invalid_calls and not messages[end - 1].tool_calls:
        end -= 1  # History repair will answer it.
    while end and is_feedback(messages[end - 1]):
        start = end
        while start and is_feedback(messages[start - 1]):
            start -= 1
        is_discarded = start and messages[start - 1].role == "assistant"
        if not is_discarded and messages[start].role == "tool":  # Other calls of that reply have run.
            break
        end = start - 1 if is_discarded else start
    return messages[:end]


def described(request: Request) -> list[str]:
    """A request's tools and conversation as lines, without ids, reasoning or a protocol's spelling."""
    lines = []
    for tool in sorted(request.tools, key=lambda tool: tool.name):
        schema = msgspec.json.encode(tool.parameters, enc_hook=str, order="sorted").decode(errors="replace")
        lines.append(f"tool {tool.name}: {tool.description or ''} {schema}")
    for message in first_try_of(request.messages):
        role = "system" if message.role == "developer" else message.role
        if is_feedback(message):  # Its wording is toolwire's, and changes from release to release.
            continue
        for part in message.parts:
            if isinstance(part, Text):
                lines += [f"{role}: {line.strip()}" for line in part.text.splitlines() if line.strip()]
            elif isinstance(part, Media):
                data = (part.inline() or ("", part.url or str(part.details)))[1]
                lines.append(f"{role}: {part.kind} {_digest([data]).hex()[:12]}")
            elif isinstance(part, ToolCall):
                lines.append(f"call {part.name}: {to_json(dict(sorted(part.args.items())))}")
    return lines


def key_of(request: Request) -> bytes:
    return _digest(described(request))


def _digest(lines: list[str]) -> bytes:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).digest()


@dataclass(frozen=True, slots=True)
class Failure:
    """One thing that went wrong in a try. `tool` is empty if it was no call."""

    tool: str
    cause: str
    example: str


@dataclass
class TurnResult:
    """How one request to a model went, over all its tries.

    Attributes:
        called: The tools that the last reply calls, sorted. None if there was no usable reply.
        causes: What was wrong with each try that had a flaw.
        usages: The tokens of each try.
        costs: What the server said that each try cost, where it did.
    """

    called: list[str] | None = None
    was_repaired: bool = False
    causes: list[str] = field(default_factory=list)
    seconds: float | None = None
    failures: list[Failure] = field(default_factory=list)
    usages: list[Json] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        if self.called is None:
            return "failed"
        if any(cause != "paused" for cause in self.causes):
            return "asked_again"
        return "repaired" if self.was_repaired else "clean"

    def add_try(self, reply: Message, asked: Request) -> bool:
        """Note one reply, and say whether it needs no further try."""
        if reply.usage:
            self.usages.append(reply.usage)
        if "cost" in reply.metadata:
            self.costs.append(reply.metadata["cost"])
        flaw, invalid = judge(reply, asked), reply.invalid_calls
        self.failures += map(_failure_of, invalid)
        if flaw and not invalid and flaw.cause != "paused":
            self.failures.append(Failure("", flaw.cause, flaw.reason))
        stands = AskingPolicy().next_step(flaw, self.causes) == "accept"
        self.called = sorted(call.name for call in reply.tool_calls) if stands else None
        self.was_repaired = any(call.repairs for call in reply.tool_calls)
        if flaw or invalid:  # Beside a valid call, an invalid one is no flaw of the whole reply.
            self.causes.append(flaw.cause if flaw else "invalid_calls")
        return stands and not invalid


def _failure_of(call: InvalidToolCall) -> Failure:
    return Failure(call.name[:80], call.kind, f"{call.raw[:200]}: {call.reason[:300]}")


@dataclass
class RecordedTurn:
    """A first try of a recording, with how its turn went. `place` is its id, or else its file and line."""

    model: str
    provider: str
    place: str
    asked: Request
    result: TurnResult


def turns_in(exchanges: Iterable[tuple[int, Recorded]], name: str) -> Iterator[RecordedTurn]:
    """The turns in the order in which they ended. Concurrent ones may be mixed in the file."""
    unfinished: OrderedDict[bytes, deque[RecordedTurn]] = OrderedDict()
    count, reader = 0, ReplyReader()
    for line, exchange in exchanges:
        place = f"{name}, line {line}"
        asked = asked_in(exchange, place)
        key, first_try = key_of(asked), first_try_of(asked.messages)
        is_first = exchange.attempt == 1 and len(first_try) == len(asked.messages)
        if not is_first and key in unfinished:
            turn, count = unfinished[key].popleft(), count - 1
            if not unfinished[key]:
                del unfinished[key]
        elif exchange.attempt > 1 or len(first_try) < len(asked.messages):
            continue  # Its first try was usable and broke a rule, or stands in another file.
        else:
            model, provider = str(exchange.request.get("model", "")), exchange.provider
            turn = RecordedTurn(model, provider, exchange.id or place, asked, TurnResult())
        if _add_exchange(turn, exchange, reader):
            yield turn
            continue
        unfinished.setdefault(key, deque()).append(turn)
        count += 1
        if count > _MOST_OPEN_TURNS:
            _, oldest = unfinished.popitem(last=False)
            count -= len(oldest)
            yield from oldest
    for left in unfinished.values():
        yield from left


def _add_exchange(turn: RecordedTurn, exchange: Recorded, reader: ReplyReader) -> bool:
    result = turn.result
    if exchange.seconds is not None:
        result.seconds = (result.seconds or 0) + exchange.seconds
    try:
        return result.add_try(reader.read(exchange, turn.asked), turn.asked)
    except (ToolwireError, *MISSHAPEN) as error:
        result.failures.append(Failure("", "request_failed", str(error)[:500]))
        return False
