"""Carries a wrapper's change of system message, tools or model to a chat model called inside a node.

LangChain offers no way to do that. So when a wrapper first changes a request, the methods of `BaseChatModel`
that start a request are patched. They do as before, except inside a block of `applied`.
"""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeAlias

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool

from toolwire.hooks.agent import OwnStep
from toolwire.hooks.nodes import Work, arun_steps, run_steps
from toolwire.hooks.state_view import as_messages
from toolwire.middleware.messages import with_text_added
from toolwire.middleware.steps import Steps

_RUN_SETTINGS = ("callbacks", "tags", "metadata", "run_name", "run_id")
Changed: TypeAlias = tuple[Runnable[Any, Any], list[Any]]
# From a call's model, prompts and settings to the model and prompts to use. None leaves the call as it is.
Change: TypeAlias = Callable[[BaseChatModel, list[Any], dict[str, Any]], Changed | None]

_active: ContextVar[Change | None] = ContextVar("toolwire_model_change", default=None)
_install_lock = threading.Lock()
_installed = False


class RequestChanges:
    """How a request differs from what its node would send without hooks.

    Args:
        request: The request after the wrappers.
        first: The request before them.
        node_tools: The tools of the graph's `ToolNode`s, which the node binds itself if it wants them.
    """

    def __init__(
        self, request: ModelRequest[Any], first: ModelRequest[Any], node_tools: Mapping[str, BaseTool]
    ) -> None:
        self._request = request
        self._node_tools = node_tools
        self._offered = {tool_name(tool): tool for tool in request.tools}
        model: Any = request.model
        self._settings = dict(request.model_settings)
        if isinstance(model, RunnableBinding) and model.bound is first.model:  # request.model.bind(...)
            model, self._settings = model.bound, {**model.kwargs, **self._settings}
        self._model = None if isinstance(model, OwnStep) else model
        self._added = {name: tool for name, tool in self._offered.items() if tool is not node_tools.get(name)}
        # Whether a wrapper has filtered the tools. It saw only those of the `ToolNode`s, so any other tool
        # that the node binds escapes the filter, and is listed in `unseen_tools`.
        self._filters = request.tools is not first.tools and len(request.tools) <= len(first.tools)
        changed = {
            "system message": request.system_message is not None,
            "tools": bool(self._added or self._filters or node_tools.keys() - self._offered.keys()),
            "tool choice": request.tool_choice is not None,
            "model": model is not first.model,
            "model settings": bool(self._settings),
            "response format": request.response_format is not None,
        }
        self.missed = [name for name, is_changed in changed.items() if is_changed]
        """The changes that have reached no model so far."""
        self.unseen_tools: list[str] = []
        self._changes_tools = changed["tools"] or changed["tool choice"]
        if self._filters and not self._added and node_tools.keys() <= self._offered.keys():
            self.missed.remove("tools")  # a filter that removed nothing
        self.has_changes = any(changed.values())

    def applied_to(
        self, model: BaseChatModel, prompts: list[Any], settings: dict[str, Any]
    ) -> tuple[Runnable[Any, Any], list[Any]]:
        """The model and the prompts to use instead of those of one call."""
        request = self._request
        reached = {"system message", "model settings"}
        if request.system_message is not None:
            prompts = [
                _with_system_message(prompt, request.system_message, request.messages) for prompt in prompts
            ]
        is_structured = "ls_structured_output_format" in settings or "response_format" in settings
        changes_model = self._model is not None and "response_format" not in settings
        changes_tools = self._changes_tools and not is_structured
        if changes_model:
            reached.add("model")
        if changes_tools:
            reached |= {"tools", "tool choice"}
        self.missed = [name for name in self.missed if name not in reached]
        if not changes_model and not changes_tools:
            return model.bind(**settings | self._settings), prompts

        tools = list(settings.get("tools") or ())
        choice = _as_bind_tools_choice(settings.get("tool_choice"))
        if changes_tools:
            tools = self._changed_tools(tools)
            if request.tool_choice:
                choice = request.tool_choice
            elif choice not in ("any", "none", *map(tool_name, tools)):  # Its tool has been removed.
                choice = None
        if changes_model:  # the other settings are specific to the first model's provider
            tools = [
                self._offered.get(tool_name(tool), tool) if changes_tools else self._as_tool(tool)
                for tool in tools
            ]
            model = self._model  # type: ignore[assignment]
            settings = {"stop": settings["stop"]} if "stop" in settings else {}
        # Providers refuse `parallel_tool_calls` in a request without tools.
        replaced = ("tools", "tool_choice") if tools else ("tools", "tool_choice", "parallel_tool_calls")
        others = {key: value for key, value in settings.items() if key not in replaced}
        bound = model.bind_tools(tools, tool_choice=choice) if tools else model
        return bound.bind(**others | self._settings), prompts

    def _changed_tools(self, bound: list[Any]) -> list[Any]:
        """The tools that the node has bound, after the wrappers' removals and additions."""
        known = self._node_tools.keys() | self._offered.keys()
        if self._filters:
            self.unseen_tools = [tool_name(tool) for tool in bound if tool_name(tool) not in known]
        dropped = (self._node_tools.keys() - self._offered.keys()) | self._added.keys()
        return [*(tool for tool in bound if tool_name(tool) not in dropped), *self._added.values()]

    def _as_tool(self, tool: Any) -> Any:
        return self._node_tools.get(tool_name(tool), tool)


def tool_name(tool: Any) -> str:
    """The name of a tool, or of its schema in a provider's format."""
    if not isinstance(tool, Mapping):
        return str(getattr(tool, "name", None) or getattr(tool, "__name__", tool))
    inner = tool.get("function") or tool.get("toolSpec") or tool
    return str(inner.get("name") or inner.get("title") or inner.get("type") or inner)


def _as_bind_tools_choice(choice: Any) -> Any:
    """A provider's tool choice as `bind_tools` takes it: `{"type": "tool", "name": "x"}` becomes `"x"`."""
    name = tool_name(choice) if isinstance(choice, Mapping) else choice
    return {"required": "any", "auto": None}.get(name, name)


def messages_of(prompt: Any) -> list[BaseMessage]:
    """The messages of a prompt, in any form that a chat model takes."""
    if isinstance(prompt, PromptValue):
        return prompt.to_messages()
    return as_messages([prompt] if isinstance(prompt, str | BaseMessage) else list(prompt))


def _with_system_message(prompt: Any, system: SystemMessage, history: list[Any]) -> list[BaseMessage]:
    """Add the wrappers' system message to the prompt.

    If the node has written one too, the two are joined, since the wrappers never saw the node's.
    """
    messages = messages_of(prompt)
    node_system = messages[0] if messages else None
    # A system message that comes from the history is not the node's.
    if not isinstance(node_system, SystemMessage) or (history and node_system == history[0]):
        return [system, *messages]
    if isinstance(system.content, str):
        return [with_text_added(node_system, system.content), *messages[1:]]
    blocks = (
        [{"type": "text", "text": node_system.content}]
        if isinstance(node_system.content, str)
        else node_system.content
    )
    return [node_system.model_copy(update={"content": [*blocks, *system.content]}), *messages[1:]]


@contextmanager
def applied(change: Change | None) -> Iterator[None]:
    """Apply `change` to each call of a chat model inside this block."""
    if change is not None and not _installed:
        _install()
    token = _active.set(change)
    try:
        yield
    finally:
        _active.reset(token)


def _install() -> None:
    global _installed  # noqa: PLW0603
    with _install_lock:
        if not _installed:
            for name, wrap in _PATCHES.items():
                original = getattr(BaseChatModel, name)
                setattr(BaseChatModel, name, wraps(original)(wrap(original)))
            _installed = True


# Each patch switches the changes off during the changed call, so that they are applied only once.


def _changed(
    model: BaseChatModel, prompts: list[Any], settings: dict[str, Any], *skipped: str
) -> Changed | None:
    """Apply the active change to a call. `skipped` names the method's arguments that are not settings."""
    change = _active.get()
    if change is None:
        return None
    return change(model, prompts, {key: value for key, value in settings.items() if key not in skipped})


def _generation(changed: Changed, settings: dict[str, Any]) -> Steps[LLMResult]:
    """Do the work of `generate` with the changed model and prompts."""
    run = {key: settings.get(key) for key in _RUN_SETTINGS}
    stop = settings["stop"]
    target, prompts = changed
    bound: dict[str, Any] = {}
    while isinstance(target, RunnableBinding) and not target.config:
        bound = {**target.kwargs, **bound}
        target = target.bound
    with applied(None):
        if isinstance(chat := target, BaseChatModel):
            options: Any = {"stop": stop, **run, **bound}
            result: LLMResult = yield Work(
                lambda: chat.generate(prompts, **options), lambda: chat.agenerate(prompts, **options)
            )
            return result
        # A wrapper chose a runnable with no `generate`, such as `model.with_retry()`.
        config: Any = {key: value for key, value in run.items() if value}
        other = target.bind(**{"stop": stop, **bound})
        replies = yield Work(lambda: other.batch(prompts, config), lambda: other.abatch(prompts, config))
        return LLMResult(generations=[[ChatGeneration(message=reply)] for reply in replies])


def _generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **settings: Any) -> Any:
        settings |= {"stop": stop, "callbacks": callbacks}
        if not (changed := _changed(self, messages, settings, "stop", *_RUN_SETTINGS)):
            return original(self, messages, **settings)
        return run_steps(_generation(changed, settings))

    return generate


def _agenerate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def agenerate(
        self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **settings: Any
    ) -> Any:
        settings |= {"stop": stop, "callbacks": callbacks}
        if not (changed := _changed(self, messages, settings, "stop", *_RUN_SETTINGS)):
            return await original(self, messages, **settings)
        return await arun_steps(_generation(changed, settings))

    return agenerate


def _streaming(without_changes: Callable[[Any], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Patch `stream` or `astream`. `without_changes` wraps the stream, so that it is not changed again."""

    def stream(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        if not (changed := _changed(self, [input], settings)):
            return original(self, input, config, **settings)
        model, [prompt] = changed
        with applied(None):
            return without_changes(getattr(model, original.__name__)(prompt, config))

    return stream


def _events(without_changes: Callable[[Any], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def stream_events(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        # The older versions call `astream`.
        if settings.get("version") != "v3" or not (changed := _changed(self, [input], settings, "version")):
            return original(self, input, config, **settings)
        model, [prompt] = changed
        with applied(None):
            return without_changes(getattr(model, original.__name__)(prompt, config, version="v3"))

    return stream_events


def _chunks(chunks: Any) -> Iterator[Any]:
    """Yield the chunks, with changes switched off only while the next one is being produced."""
    with closing(chunks):
        while True:
            with applied(None):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


async def _achunks(chunks: Any) -> AsyncIterator[Any]:
    async with aclosing(chunks):
        while True:
            with applied(None):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk


async def _awaited(stream: Awaitable[Any]) -> Any:
    with applied(None):
        return await stream


# `invoke`, `batch` and the rest end in one of these.
_PATCHES: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "generate": _generate,
    "agenerate": _agenerate,
    "stream": partial(_streaming, _chunks),
    "astream": partial(_streaming, _achunks),
    "stream_events": partial(_events, lambda stream: stream),
    "astream_events": partial(_events, _awaited),
}
