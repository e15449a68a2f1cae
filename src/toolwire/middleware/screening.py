"""Keeps a model's unchecked reply from whoever listens to the run: streams, callbacks and caches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from langchain.agents.middleware import ModelResponse
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, Generation
from langchain_core.runnables.config import ensure_config, patch_config, var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from toolwire.langchain.listeners import EVENT_NAME
from toolwire.middleware.words import Mask, masked_value

_MODEL_EVENTS = ("on_llm_new_token", "on_stream_event", "on_llm_end", "on_llm_error")
_SCREENED_EVENTS = (*_MODEL_EVENTS, "on_chain_start", "on_chain_end", "on_custom_event")


class Screen(NamedTuple):
    """A guard's two filters: one for a whole model response, and one for any other text."""

    check: Callable[[ModelResponse[Any]], ModelResponse[Any]]
    mask: Mask


_screens: ContextVar[tuple[Screen, ...]] = ContextVar("toolwire_screens", default=())


@contextmanager
def screened(screen: Screen) -> Iterator[None]:
    """Filter what streams and callbacks see of every model call inside the block, to any model."""
    config = ensure_config()
    callbacks = CallbackManager.configure(config.get("callbacks"), inheritable_tags=[TAG_NOSTREAM])
    stand_ins: dict[int, Any] = {}
    for handlers in (callbacks.handlers, callbacks.inheritable_handlers):
        handlers[:] = [
            stand_ins.setdefault(id(handler), _ScreenedHandler(handler, screen)) for handler in handlers
        ]
    config_token = var_child_runnable_config.set(patch_config(config, callbacks=callbacks))
    screens_token = _screens.set((*_screens.get(), screen))
    try:
        yield
    finally:
        _screens.reset(screens_token)
        var_child_runnable_config.reset(config_token)


def passes_screens(response: ModelResponse[Any]) -> bool:
    """Whether every guard around this model call will leave the response as it is."""
    return all(screen.check(response) == response for screen in _screens.get())


def masked_by_screens(value: Any) -> Any:
    """Apply the active guards' masks to a value, such as a copy of the answer in a node's state."""
    for screen in _screens.get():
        value = masked_value(value, screen.mask)
    return value


class _ScreenedHandler:
    """A proxy for a callback handler. It withholds the tokens, and sends the checked reply as one."""

    def __init__(self, handler: BaseCallbackHandler, screen: Screen) -> None:
        self._handler = handler
        self._screen = screen
        self._streamed: set[UUID] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return self._handler.__class__  # LangChain finds its tracers and streams with `isinstance`.

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._handler, name)
        if name in ("tap_output_iter", "tap_output_aiter"):  # the chunks of a chain around the model
            return lambda run_id, chunks: chunks
        if name == "copy_with_metadata_defaults":  # LangSmith's tracer is copied for each run
            return lambda **options: _ScreenedHandler(original(**options), self._screen)
        if name not in _SCREENED_EVENTS:
            return original

        def handle(*args: Any, **options: Any) -> None:
            for call in self._calls(name, *args, **options):
                call()

        async def ahandle(*args: Any, **options: Any) -> None:
            for call in self._calls(name, *args, **options):
                if inspect.isawaitable(result := call()):
                    await result

        methods = (original, self._handler.on_llm_new_token) if name == "on_llm_end" else (original,)
        return ahandle if any(map(inspect.iscoroutinefunction, methods)) else handle

    def _calls(
        self, event: str, first: Any = None, *rest: Any, **options: Any
    ) -> Iterator[Callable[[], Any]]:
        """The calls to make on the real handler for one event, whose first argument is `first`."""
        if event in ("on_llm_new_token", "on_stream_event"):
            self._streamed.add(options["run_id"])
            return
        if event == "on_custom_event" and first == EVENT_NAME:
            return
        if event == "on_chain_end":
            first = masked_value(first, self._screen.mask)
            if "inputs" in options:  # those of a step that read a stream
                options["inputs"] = masked_value(options["inputs"], self._screen.mask)
        elif event == "on_chain_start":  # A parser after the model gets the reply as its input.
            rest = tuple(masked_value(list(rest), self._screen.mask))
        elif event == "on_llm_error":
            options.pop("response", None)  # the text so far
        elif event == "on_llm_end":
            checked = [list(map(self._checked, generations)) for generations in first.generations]
            first = first.model_copy(update={"generations": checked})
            if options["run_id"] in self._streamed:
                reply = checked[0][0].message
                chunk = ChatGenerationChunk(message=AIMessageChunk(content=str(reply.text), id=reply.id))
                yield partial(self._handler.on_llm_new_token, chunk.text, chunk=chunk, **options)
        yield partial(getattr(self._handler, event), first, *rest, **options)

    def _checked(self, generation: Generation) -> ChatGeneration:
        reply = generation.message if isinstance(generation, ChatGeneration) else AIMessage(generation.text)
        return ChatGeneration(
            message=self._screen.check(ModelResponse([reply])).result[-1],
            generation_info=masked_value(generation.generation_info, self._screen.mask),
        )
