"""`toolwire probe`: a handful of small requests, and what their replies say about a server."""

import json
import re
import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from langchain_core.exceptions import ContextOverflowError, ModelAPIError, ModelInvalidRequestError
from langchain_core.messages import AIMessage, ToolMessage
from rich.table import Table
from rich.text import Text

from toolwire.cli.options import ModelChoice
from toolwire.cli.terminal import console, one_line, print_json, safe
from toolwire.client.endpoint import Endpoint
from toolwire.client.ollama import listed_context
from toolwire.client.target import locate, without_secrets
from toolwire.core.assembly.assembler import LEAKED
from toolwire.core.errors import UsageError
from toolwire.core.history.reading import read_message
from toolwire.core.providers import PROVIDERS, for_model
from toolwire.core.providers.profiles import profile_of
from toolwire.formats import format_for
from toolwire.formats.detection import detect_format
from toolwire.langchain.settings import core_of

_TOOL: dict[str, Any] = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
_ONE_CALL = "What is the weather in Oslo?"
_TWO_CALLS = "What is the weather in Oslo and in Lima? Look up both at once."
_NO_CALL = "Say hello."
_MAX_TOKENS = 2048
# A server that refuses a request's shape often does so with a 500.
_REJECTIONS = (ModelInvalidRequestError, ModelAPIError, ContextOverflowError)
_ABOUT_TOKENS = re.compile(r"max\w*_tokens|context", re.IGNORECASE)
_ABOUT_STREAMING = re.compile(r"\bstream(ing)?\b", re.IGNORECASE)


@dataclass
class Findings:
    """What a probe has found out. None means that a check could not be tried."""

    native_calls: bool = False
    parallel_calls: bool | None = None
    leaked_format: str | None = None
    prompted_format: str | None = None
    reasoning_field: str | None = None
    reasoning_accepted_back: bool | None = None
    forced_choice: bool | None = None
    usage: bool = False
    quirks_mended: list[str] = field(default_factory=list)
    rejected_requests: list[str] = field(default_factory=list)
    profile: dict[str, Any] = field(default_factory=dict)
    works: bool = False


class Probe:
    """Probes one model.

    Attributes:
        settings: The arguments of `ChatToolwire` that were found to be needed.
        overrides: The fields of its provider that were found to be wrong.
    """

    def __init__(self, choice: ModelChoice) -> None:
        self._choice = choice
        target = locate(choice.provider, choice.base_url, choice.api)
        self.provider, self.address, self.api = target.provider, target.address, target.api
        self._max_tokens: int | None = _MAX_TOKENS
        self._endpoint: Endpoint | None = None
        self.findings = Findings()
        self.settings: dict[str, Any] = {}
        self.overrides: dict[str, Any] = {}

    def run(self) -> Findings:
        found = self.findings
        reply = self._native_call() or self._prompted_call()
        self._read_profile()
        if reply is None:
            return found
        found.works = self._accepts_result(reply)
        if both := self._ask([_TWO_CALLS]):
            found.parallel_calls = len(both.tool_calls) > 1
        if not found.prompted_format:
            self._try_forcing()
        return found

    def _native_call(self) -> AIMessage | None:
        """Ask for a call through the server's tool support, dropping any field that the server refuses."""
        reply = self._ask([_ONE_CALL], leaked_calls=False)
        while reply is None and self._leave_out(self.findings.rejected_requests[-1]):
            reply = self._ask([_ONE_CALL], leaked_calls=False)
        if self.findings.prompted_format:  # `ChatToolwire` has fallen back on tools in the prompt.
            return self._with_call(reply)
        if reply is None or reply.tool_calls:
            self.findings.native_calls = reply is not None
            return reply
        leak = detect_format(reply.text, {_TOOL["name"]: _TOOL["parameters"]})
        if leak is None:
            return None
        self.findings.leaked_format = leak.name
        if leak != format_for(self._choice.model or ""):
            self.settings["leaked_calls"] = leak.name
        return self._with_call(self._ask([_ONE_CALL]))

    def _leave_out(self, rejection: str) -> bool:
        """Stop sending the field that a rejection names. False if there is no such field left to drop."""
        if "stream_options" in rejection and "ask_for_usage" not in self.overrides:
            self.overrides["ask_for_usage"] = False
        elif _ABOUT_TOKENS.search(rejection) and self._max_tokens:
            self._max_tokens = None
        elif _ABOUT_STREAMING.search(rejection) and "streaming" not in self.settings:
            self.settings["streaming"] = False
        else:
            return False
        return True

    def _prompted_call(self) -> AIMessage | None:
        """Ask for a call with the tools in the prompt, in one text format after another."""
        self.settings.pop("leaked_calls", None)
        tried, self.findings.prompted_format = self.findings.prompted_format, None
        model_format = format_for(self._choice.model or "")
        preferred = [model_format.name] if model_format else []
        for name in dict.fromkeys([*preferred, "hermes", "smollm2"]):
            if name != tried and (reply := self._with_call(self._ask([_ONE_CALL], format=name))):
                self.findings.prompted_format = self.settings["format"] = name
                return reply
        return None

    def _accepts_result(self, reply: AIMessage) -> bool:
        """Whether the server accepts a call's result. If not, try again without the reasoning."""
        results = [ToolMessage("4 degrees, rain", tool_call_id=call["id"]) for call in reply.tool_calls]
        history = [_ONE_CALL, reply, *results]
        accepted = self._ask(history) is not None
        if not reply.additional_kwargs.get("reasoning_content") or self.provider.reasoning_field is None:
            return accepted
        self.findings.reasoning_accepted_back = accepted
        if not accepted:
            self.overrides.update(reasoning_field=None, opaque_fields=())
        return accepted or self._ask(history) is not None

    def _try_forcing(self) -> None:
        """Find out whether the server can force a call.

        The choice goes in `extra_body`, which is sent as it is. `ChatToolwire` might otherwise emulate it.
        """
        api = self.api or self.provider.api
        reply = self._ask(
            [_NO_CALL], extra_body={"tool_choice": {"type": "any"} if api == "messages" else "required"}
        )
        self.findings.forced_choice = self._with_call(reply) is not None
        if not self.findings.forced_choice and "required" in self.provider.tool_choices:
            self.overrides["tool_choices"] = ()

    def _read_profile(self) -> None:
        name = self._choice.model or ""
        self.findings.profile = {} if self.provider.self_hosted else profile_of(self.provider, name)
        if self.findings.profile or not self._endpoint:
            return
        facts = self._endpoint.facts(name)
        known = {
            "max_input_tokens": listed_context(self._endpoint.listed_models(), name) or facts.context,
            "image_inputs": facts.takes_images,
            "tool_calling": facts.takes_tools,
        }
        self.findings.profile = {key: value for key, value in known.items() if value is not None}

    def _with_call(self, reply: AIMessage | None) -> AIMessage | None:
        """The reply if it calls the probe's tool, or else None."""
        is_right = reply and any(call["name"] == "get_weather" for call in reply.tool_calls)
        return reply if is_right else None

    def _ask(self, history: list[Any], **settings: Any) -> AIMessage | None:
        """The reply, or None if the server refuses this request. Faults that no setting cures are raised."""
        provider = replace(for_model(self.provider, self._choice.model or ""), **self.overrides)
        model = self._choice.build(
            provider=provider, max_tokens=self._max_tokens, max_retries=1, **self.settings | settings
        )
        endpoint = core_of(model).source
        assert isinstance(endpoint, Endpoint)
        if self._endpoint:  # What an earlier request found out holds for this one.
            endpoint.workarounds = self._endpoint.workarounds
        self._endpoint = endpoint
        try:
            with warnings.catch_warnings(action="ignore"):
                reply = model.bind_tools([_TOOL]).invoke(history)
        except _REJECTIONS as rejection:
            self.findings.rejected_requests.append(str(rejection))
            return None
        if (learnt := endpoint.workarounds.get(model.model)) and learnt.format and not model.format:
            self.findings.prompted_format = learnt.format.name
        self._note(reply)
        return reply

    def _note(self, reply: AIMessage) -> None:
        found, message = self.findings, read_message(reply)
        found.usage |= reply.usage_metadata is not None
        if reply.text.lstrip().startswith("<think>"):
            found.reasoning_field = "<think> in content"
        elif message.reasoning and not found.reasoning_field:
            found.reasoning_field = message.reasoning_field
        repairs = (repair for made in reply.response_metadata.get("repairs", {}).values() for repair in made)
        found.quirks_mended = sorted({*found.quirks_mended, *repairs} - {LEAKED})


# Printing the findings as a table or as JSON, with the `ChatToolwire(...)` call that works.

_ROWS = {
    "native calls": "native_calls",
    "parallel calls": "parallel_calls",
    "calls leaked as text": "leaked_format",
    "calls with prompted tools": "prompted_format",
    "reasoning field": "reasoning_field",
    "reasoning accepted back": "reasoning_accepted_back",
    "forced choice": "forced_choice",
    "usage": "usage",
    "quirks repaired": "quirks_mended",
}
_MAY_BE_UNTRIED = ("parallel_calls", "prompted_format", "reasoning_accepted_back", "forced_choice")


def run_probe(choice: ModelChoice, *, as_json: bool) -> bool:
    """Probe and report; return whether a way was found."""
    if not (choice.base_url or choice.provider) or not choice.model:
        raise UsageError("Give an address and a model: toolwire probe http://localhost:8000/v1 MODEL")
    probe = Probe(choice)
    with console(stderr=True).status("Probing"):
        findings = asdict(probe.run())
    findings["refusals"] = findings.pop("rejected_requests")  # Its name in the JSON output.
    line = _constructor_line(probe, choice) if findings["works"] else None
    if as_json:
        print_json({**findings, "line": line})
        return line is not None
    table = Table("check", "finding")
    for label, name in _ROWS.items():
        table.add_row(label, Text(_finding_text(findings[name], name in _MAY_BE_UNTRIED)))
    out = console()
    out.print(table, soft_wrap=False)
    if findings["profile"]:
        out.print(f"profile={findings['profile']!r}", markup=False)
    for rejection in findings["refusals"]:
        out.print(f"refused: {one_line(rejection)}", style="dim")
    out.print(safe(line or "No way was found to get a tool call and its result through."), style="bold")
    return line is not None


def _finding_text(finding: Any, may_be_untried: bool) -> str:
    if isinstance(finding, bool):
        return "yes" if finding else "no"
    if finding:
        return one_line("; ".join(finding) if isinstance(finding, list) else finding)
    return "not tried" if may_be_untried else "none"


def _constructor_line(probe: Probe, choice: ModelChoice) -> str:
    """The `ChatToolwire(...)` call that works with this server, as source code."""
    arguments = {"model": _literal(choice.model)}
    if choice.base_url:
        arguments["base_url"] = _literal(without_secrets(probe.address))
    if probe.overrides:
        arguments["provider"] = _provider_source(probe, choice.model or "")
    elif choice.provider:
        arguments["provider"] = _literal(probe.provider.name)
    if probe.api:
        arguments["api"] = _literal(probe.api)
    if choice.key_variable:
        arguments["api_key"] = f"os.environ[{_literal(choice.key_variable)}]"
    arguments |= {name: _literal(value) for name, value in probe.settings.items()}
    return f"ChatToolwire({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _provider_source(probe: Probe, model: str) -> str:
    plain, used = vars(probe.provider), vars(for_model(probe.provider, model)) | probe.overrides
    changed = [f"{name}={_literal(value)}" for name, value in used.items() if value != plain[name]]
    if probe.provider.name in PROVIDERS:
        return f"Provider.named({', '.join([_literal(probe.provider.name), *changed])})"
    return f"Provider({', '.join(changed)})"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
