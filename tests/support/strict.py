"""Seventeen strict providers, written from their rules. Nothing here reads toolwire's descriptions.

Each refuses what its provider is reported to refuse, and replies with that provider's quirks.
What a provider ignores silently, to the user's harm, is refused here too, and marked "silent".
"""

import json
import re
from itertools import pairwise

from tests.support.server import Server, json_answer
from tests.support.streams import delta, entry

SIGNATURE = "c2lnbmVk"
PLAIN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id"}


def calling(body):
    return [message for message in body["messages"] if message.get("tool_calls")]


def calls(body):
    return [call for message in calling(body) for call in message["tool_calls"]]


def roles(body):
    return [message["role"] for message in body["messages"]]


def well_formed(body):
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                yield "a tool message must follow the call it answers"
                return
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            yield "every call needs a tool message"
        if message.get("tool_calls") == []:
            yield "tool_calls may not be empty"
        if message["role"] == "assistant" and not message.get("content") and not message.get("tool_calls"):
            yield "an assistant message needs content or calls"
        waiting = [call["id"] for call in message.get("tool_calls", ())]
    if waiting:
        yield "every call needs a tool message"
    ids = [call["id"] for call in calls(body)]
    if not all(ids) or len(set(ids)) < len(ids):
        yield "ids must be present and distinct"
    for call in calls(body):
        try:
            is_object = isinstance(json.loads(call["function"]["arguments"]), dict)
        except (TypeError, ValueError):
            is_object = False
        if not is_object or not call["function"]["name"]:
            yield "a call needs a name, and a JSON object as text"
    if body.get("tools") == [] or ("tool_choice" in body and "tools" not in body):
        yield "tools may not be empty"


def ids_like(pattern, note=""):
    def rule(body):
        if not all(re.fullmatch(pattern, call["id"]) for call in calls(body)):
            yield f"{note}ids must match {pattern}"

    return rule


def needs_reasoning(body):
    if not all(m.get("reasoning_content") for m in body["messages"] if m["role"] == "assistant"):
        yield "reasoning_content must be passed back"


def no_unknown_keys(body):
    for message in body["messages"]:
        extra = [set(call) - {"id", "type", "function"} for call in message.get("tool_calls", ())]
        if set(message) - PLAIN_KEYS or any(extra):
            yield "a message holds an unknown property"


def reads_only_reasoning(body):
    if any("reasoning_content" in message for message in body["messages"]):
        yield "silent: reasoning_content is dropped"


def needs_signature(body):
    for message in calling(body):
        signature = (
            message["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
        )
        is_own = message["tool_calls"][0]["function"]["arguments"].count("gemini")
        if signature != (SIGNATURE if is_own else "skip_thought_signature_validator"):
            yield "a function call is missing its thought_signature"


def needs_details(body):
    for message in calling(body):
        is_own = "openrouter" in message["tool_calls"][0]["function"]["arguments"]
        if is_own and SIGNATURE not in json.dumps(message.get("reasoning_details")):
            yield "reasoning_details must be preserved"


def one_leading_system(body):
    if "system" in roles(body)[1:]:
        yield "the system message must be at the beginning"


def no_developer(body):
    if "developer" in roles(body):
        yield "unknown role developer"


def no_user_after_tool(body):
    if ("tool", "user") in pairwise(roles(body)):
        yield "unexpected role user after role tool"


def no_null_content(body):
    if any(message.get("content") is None for message in body["messages"]):
        yield "invalid message content type: nil"


def without(name, note=""):
    def rule(body):
        if name in body:
            yield f"{note}{name} is not supported"

    return rule


def choices(*allowed, note=""):
    def rule(body):
        choice = body.get("tool_choice", "auto")
        if ("named" if isinstance(choice, dict) else choice) not in ("auto", *allowed):
            yield f"{note}this choice of tool is not supported"

    return rule


def nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(inner)


def schemas(body):
    return [tool["function"].get("parameters", {}) for tool in body.get("tools", ())]


def legal_names(body):
    named = [*body.get("tools", ()), *calls(body)]
    if not all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", each["function"]["name"]) for each in named):
        yield "a function's name must match ^[a-zA-Z0-9_-]{1,64}$"


def text_results(body, note=""):
    if any(
        message["role"] == "tool" and not isinstance(message["content"], str) for message in body["messages"]
    ):
        yield f"{note}a tool message holds only text"


def no_keywords(*keywords, note=""):
    def rule(body):
        if found := {key for node in nodes(schemas(body)) for key in keywords if key in node}:
            yield f"{note}the schema holds {found.pop()}"

    return rule


def plain_root(body):
    if any(schema.keys() & {"anyOf", "oneOf", "allOf"} for schema in schemas(body)):
        yield "the schema may not have anyOf at its top level"


def typed_branches(body):
    if any("type" in node and node.keys() & {"anyOf", "$ref"} for node in nodes(schemas(body))):
        yield "not a valid moonshot flavored json schema"


def has_properties(body):
    if any("properties" not in schema for schema in schemas(body)):
        yield "parameters.properties: Required"


def no_names(body):
    if any("name" in message for message in body["messages"]):
        yield "extra inputs are not permitted: name"


SILENT = "silent: "
OLD_CAP = without("max_completion_tokens", SILENT)
RULES = {
    "openai": [ids_like(".{1,40}"), without("max_tokens")],
    "anthropic": [ids_like(r"[\w-]+"), no_unknown_keys],
    "azure": [ids_like(".{1,40}"), without("max_tokens")],
    "deepseek": [needs_reasoning, choices("none"), OLD_CAP, no_developer],
    "dashscope": [choices("none"), no_developer],
    "moonshot": [needs_reasoning, choices("none"), ids_like(r"functions\.[\w-]+:\d+", SILENT), no_developer],
    "zhipu": [choices(), no_developer],
    "minimax": [no_developer],
    "gemini": [needs_signature],
    "mistral": [
        ids_like("[a-zA-Z0-9]{9}"),
        no_unknown_keys,
        no_user_after_tool,
        one_leading_system,
        no_developer,
        without("stream_options"),
    ],
    "openrouter": [needs_details],
    "groq": [no_unknown_keys],
    "vllm": [reads_only_reasoning, one_leading_system],
    "sglang": [one_leading_system],
    "llamacpp": [choices("none", "required", note=SILENT)],
    "ollama": [no_null_content, OLD_CAP, choices(note=SILENT)],
    "lmstudio": [choices("none", "required")],
}
TOOL_RULES = {
    **dict.fromkeys(["openai", "azure", "anthropic"], (legal_names, plain_root, text_results)),
    "deepseek": (legal_names, text_results),
    "moonshot": (legal_names, typed_branches),
    "gemini": (legal_names, text_results, no_keywords("$ref", "$schema", "const", "oneOf")),
    "mistral": (legal_names, no_names, without("seed")),
    "groq": (no_names,),
    "ollama": (no_keywords("$ref", "oneOf", "const", note=SILENT), lambda body: text_results(body, SILENT)),
    "lmstudio": (has_properties,),
}
REASONING_IN = {
    **dict.fromkeys(
        ["deepseek", "dashscope", "moonshot", "zhipu", "sglang", "llamacpp", "lmstudio"], "reasoning_content"
    ),
    **dict.fromkeys(["openrouter", "groq", "vllm", "ollama"], "reasoning"),
}
THINKS = {*REASONING_IN, "minimax", "mistral"}


def complaints(provider, body):
    rules = [well_formed, *RULES[provider], *TOOL_RULES.get(provider, ())]
    return [complaint for rule in rules for complaint in rule(body)]


class StrictServer(Server):
    """Calls its first tool twice a round, for `rounds` rounds after each user message, then answers."""

    def __init__(self, provider, rounds=5, refuse_silent=True):
        super().__init__(self._respond)
        self.provider, self.rounds, self.refuse_silent = provider, rounds, refuse_silent

    def _respond(self, body):
        found = [c for c in complaints(self.provider, body) if self.refuse_silent or not c.startswith(SILENT)]
        if found:
            return json_answer({"error": {"message": found[0], "type": "invalid_request_error"}}, 400)
        turns = enumerate(body["messages"])  # A user turn that is a list holds a result's image.
        asked_at = max(
            at for at, turn in turns if turn["role"] == "user" and isinstance(turn["content"], str)
        )
        round = roles(body)[asked_at:].count("assistant")
        if "response_format" in body:
            return [delta(content=json.dumps({"room": f"{self.provider} 0.0"})), self._last("stop")]
        if round >= self.rounds or "tools" not in body:
            return [*self._thinking(), delta(content="Finished."), self._last("stop")]
        name, before = body["tools"][0]["function"]["name"], len(calls(body))
        made = [self._call(name, slot, before + slot, f"{self.provider} {round}.{slot}") for slot in (0, 1)]
        finish = "stop" if self.provider == "gemini" else "tool_calls"
        return [*self._thinking(), *(delta(tool_calls=[call]) for call in made), self._last(finish)]

    def _thinking(self):
        text = "Let me think."
        if self.provider == "minimax":
            return [delta(role="assistant", content=f"<think>{text}</think>")]
        if self.provider == "mistral":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
            return [delta(role="assistant", content=[thinking])]
        fields = {REASONING_IN[self.provider]: text} if self.provider in REASONING_IN else {}
        if self.provider == "openrouter":
            fields["reasoning_details"] = [
                {"type": "reasoning.text", "index": 0, "text": text},
                {"type": "reasoning.encrypted", "index": 1, "data": SIGNATURE},
            ]
        return [delta(role="assistant", **fields)]

    def _call(self, name, slot, number, room):
        ids = {
            "moonshot": f"functions.{name}:{number}",
            "mistral": f"abcde{number:04}",
            "gemini": "",
            "deepseek": f"call_{slot}",
            "zhipu": f"call_{slot}",
            "vllm": f"chatcmpl-tool-{number:032}",
        }
        call = entry(
            slot, ids.get(self.provider, f"call_{self.provider}{number}"), name, json.dumps({"room": room})
        )
        if self.provider == "gemini":
            del call["index"]
            if slot == 0:
                call["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
        return {**call, "type": "function"}

    def _last(self, finish):
        chunk, usage = delta(finish), {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}
        if self.provider == "groq":
            return {**chunk, "x_groq": {"usage": usage}}
        (chunk["choices"][0] if self.provider == "moonshot" else chunk)["usage"] = usage
        return chunk
