"""Runs the model hooks of `AgentMiddleware` around one request, in an agent that has no tools."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, cast

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    PIIMiddleware,
    hook_config,
)
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from toolwire.client.model import Model
from toolwire.core.conversation import Message, Request, Thinking, text_message
from toolwire.core.errors import UsageError
from toolwire.core.history.content import detail_text, read_part
from toolwire.core.history.reading import read_history, read_message
from toolwire.core.tools import choice_dict, read_choice, read_tools, tool_dict
from toolwire.hooks import create_agent
from toolwire.hooks.plan import Hook, Middleware, Plan
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.messages import from_core, to_ai_message
from toolwire.langchain.settings import core_of
from toolwire.langchain.tools import bound_dict
from toolwire.middleware import Audit, LoopGuard, MessageQuota, ResponseCache, ResultLimit, WordGuard
from toolwire.middleware.guard import checks_output

Ask = Callable[[Model, Request], Awaitable[Message]]
_Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
# These never change or block a reply, so it can be streamed to the client as it arrives.
_PASS_REPLIES_ON = (Audit, LoopGuard, MessageQuota, ResponseCache, ResultLimit)


@dataclass
class _Context:
    request: Request
    system: SystemMessage | None
    ask: Ask
    request_id: str


class HookedModel:
    """The gateway's model inside its middleware.

    Attributes:
        holds_back: Some hook may change or block a reply, so the client must not see it sooner.
    """

    def __init__(self, model: ChatToolwire, middleware: Sequence[Middleware]) -> None:
        hooks = Plan(middleware, fuse=True).hooks
        listed_hooks = [
            hook for of_kind in hooks.values() for hook in of_kind if hook.middleware in middleware
        ]
        for each in middleware:
            if need := _unmet_need(each, [hook for hook in listed_hooks if hook.middleware is each]):
                raise UsageError(f"The gateway cannot run {each.name}, which needs {need}.")
        self.holds_back = any(map(_may_change_reply, listed_hooks))
        self._redactors = [
            each for each in middleware if isinstance(each, PIIMiddleware) and each.apply_to_tool_results
        ]
        self._agent = create_agent(model, middleware=[_FromClient(), *middleware, _ToModel(model)])

    async def reply_to(self, request: Request, ask: Ask, request_id: str) -> Message:
        messages = [from_core(message) for message in request.messages]
        for redactor in self._redactors:
            _redact_results(redactor, messages)
        system = messages.pop(0) if isinstance(messages[0], SystemMessage) else None
        context: Any = _Context(request, cast("SystemMessage | None", system), ask, request_id)
        state = await self._agent.ainvoke({"messages": cast("Any", messages)}, context=context)
        last = state["messages"][-1] if state["messages"] else None
        # A hook has ended the run on a tool's result, as `ToolRules(final=)` does.
        if isinstance(last, ToolMessage):
            return text_message("assistant", last.text)
        is_new = isinstance(last, AIMessage) and all(last is not message for message in messages)
        return _as_reply(last) if is_new and last else Message("assistant", [])


class _FromClient(AgentMiddleware[Any, Any, Any]):
    """Outermost: gives the other wrappers the client's tools and settings, and ends the run."""

    @hook_config(can_jump_to=["end"])
    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any]:
        return {"jump_to": "end"}  # The calls are for the client to run.

    async def awrap_model_call(self, request: ModelRequest[Any], handler: _Handler) -> ModelResponse[Any]:
        context: _Context = request.runtime.context
        given = context.request
        return await handler(
            request.override(
                system_message=context.system,
                tools=list(map(tool_dict, given.tools)),
                tool_choice=choice_dict(given.tool_choice),
                model_settings=dict(given.options),
            )
        )


class _ToModel(AgentMiddleware[Any, Any, Any]):
    """Innermost: asks the model as the gateway does without middleware."""

    stands_for_model = True

    def __init__(self, model: ChatToolwire) -> None:
        self._model = model

    async def awrap_model_call(self, request: ModelRequest[Any], handler: _Handler) -> ModelResponse[Any]:
        context: _Context = request.runtime.context
        options = dict(request.model_settings)
        if request.model is not self._model:  # A fallback model must not be asked under the first one's name.
            options.pop("model", None)
        if not isinstance(request.model, ChatToolwire):
            assert context.request.handling.adapt
            portable, _ = context.request.handling.adapt(replace(context.request, options=options), None, "")
            return await handler(request.override(model_settings=portable.options))
        tools = read_tools(tool if isinstance(tool, dict) else bound_dict(tool) for tool in request.tools)
        system = [request.system_message] if request.system_message else []
        history = read_history([*system, *request.messages])
        choice = read_choice(request.tool_choice, tools)
        changed = replace(context.request, messages=history, tools=tools, tool_choice=choice, options=options)
        return ModelResponse([to_ai_message(await context.ask(core_of(request.model), changed))])


def _unmet_need(middleware: Middleware, hooks: list[Hook]) -> str:
    """What the middleware needs that the gateway lacks, worded to follow "which needs". Empty if nothing."""
    if any(hook.pauses for hook in hooks):
        return "to pause a run"
    if getattr(middleware, "tools", None) or (hooks and all(hook.kind == "wrap_tool_call" for hook in hooks)):
        return "to run tools. The client runs those"
    added = middleware.state_schema.__annotations__.keys() - AgentState.__annotations__.keys()
    # The state of `PIIMiddleware` only records which messages it has checked, so it works without.
    is_only_a_cache = isinstance(middleware, PIIMiddleware)
    return f"stored state ({', '.join(sorted(added))})" if added and not is_only_a_cache else ""


def _redact_results(redactor: "PIIMiddleware[Any, Any]", messages: list[BaseMessage]) -> None:
    """Redact the tool results of earlier turns.

    `PIIMiddleware` checks only the newest results, and a client sends earlier ones again unredacted.
    """
    no_runtime: Any = None
    replies = [index for index, message in enumerate(messages) if isinstance(message, AIMessage)]
    for start, end in pairwise(replies):
        results = [index for index in range(start, end) if isinstance(messages[index], ToolMessage)]
        state: Any = {"messages": [messages[index] for index in (start, *results)]}
        update = redactor.before_model(state, no_runtime) or {}
        redacted = update.get("messages", state["messages"])
        for index, result in zip(results, redacted[1:], strict=True):
            messages[index] = result


def _may_change_reply(hook: Hook) -> bool:
    middleware = hook.middleware
    if (
        hook.kind not in ("wrap_model_call", "after_model", "after_agent")
        or type(middleware) in _PASS_REPLIES_ON
    ):
        return False
    if type(middleware) is WordGuard:
        return checks_output(middleware)
    return middleware.apply_to_output if type(middleware) is PIIMiddleware else True


def _as_reply(original: AIMessage) -> Message:
    """The message as a core reply. If a hook edited the reasoning, the server's copies of it are dropped."""
    reply = read_message(original)
    if reply.tool_calls:
        # No protocol can show a call that `ToolRules` has refused. Left out, it is not in the client's
        # history either, so the model does not take it for done.
        reply.parts = [part for part in reply.parts if getattr(part, "kind", None) != "broken_rule"]
    for part in reply.parts:
        if isinstance(part, Thinking) and part.native and _differ(read_part(part.native), part):
            part.native = None
    details = detail_text(reply.provider_fields.get("reasoning_details"))
    if details and _differ(Thinking(details), Thinking(reply.reasoning)):
        del reply.provider_fields["reasoning_details"]
    return reply


def _differ(first: Any, second: Any) -> bool:
    """Whether two parts' texts differ in more than whitespace."""
    return "".join(first.text.split()) != "".join(second.text.split())
