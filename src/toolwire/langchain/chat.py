"""`ChatToolwire`: a LangChain chat model on any source."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from langchain_core.callbacks import (
    AsyncCallbackManagerForLLMRun,
    BaseCallbackHandler,
    CallbackManagerForLLMRun,
    Callbacks,
)
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.uuid import uuid7

from toolwire.client.turn import Turn
from toolwire.core.conversation import Request, Tracking
from toolwire.core.deltas import EarlierTry
from toolwire.core.errors import UsageError
from toolwire.core.events import CallProgress, ReasoningDelta, TextDelta
from toolwire.core.history.reading import read_history
from toolwire.core.history.repair import HISTORY_REPLACED, unreported
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.tools import choice_dict, read_choice, read_tools, tool_dict
from toolwire.formats import Format
from toolwire.langchain.listeners import (
    ProgressReporter,
    TryReporter,
    called_with,
    closing_chunks,
    live_chunk,
    restore_invalid_calls,
    thread_of_call,
)
from toolwire.langchain.messages import convert_history, model_errors, to_ai_message
from toolwire.langchain.settings import Settings
from toolwire.langchain.sources import StreamFunction, WrappedModel
from toolwire.langchain.structured import default_method, structured_output
from toolwire.langchain.tools import bound_dict

DEFAULT_LOCAL_MODEL = "ibm-granite/granite-4.0-350m"


class ChatToolwire(Settings):
    """A chat model whose tool calls arrive whole and right, or not at all.

    Example:
        ```python
        ChatToolwire(model="deepseek-flash", provider="deepseek")
        ChatToolwire(model="Qwen/Qwen3-8B", base_url="http://localhost:8000/v1")
        ChatToolwire.from_stream(my_streaming_call)
        ChatToolwire.from_model(text_only_llm, format="hermes")
        ChatToolwire.local()
        ```
    """

    @classmethod
    def from_stream(
        cls, fn: Callable[..., Any], format: str | Path | Format | None = None, **settings: Any
    ) -> Self:
        """A model on your own streaming call.

        Args:
            fn: Sync or async. Takes `(messages, tools)` as OpenAI dicts, and yields or returns chunks:
                events of any protocol, LangChain's chunks, or strings. It also gets
                `tool_choice` and settings such as `temperature`, where it has a parameter for them.
            format: For a model that only writes text. Tools then go into the messages, and
                `tools` is empty.
            settings: Fields of this class; `provider=` makes the messages follow that provider's rules,
                and `api=` gives the messages and tools that protocol's shapes.
        """
        return cls(source=StreamFunction(fn), format=format, **settings)

    @classmethod
    def from_model(
        cls, llm: Runnable[Any, Any], format: str | Path | Format = "hermes", **settings: Any
    ) -> Self:
        """A model with tools on a LangChain model that has no `bind_tools`."""
        return cls(source=WrappedModel(llm), format=format, **settings)

    @classmethod
    def local(
        cls, model: str | PathLike[str] = DEFAULT_LOCAL_MODEL, *, constrain: bool = True, **settings: Any
    ) -> Self:
        """A model that runs in this process, on transformers. It loads at its first request.

        Args:
            model: A hub name or a folder.
            constrain: Hold calls to their tools' schemas while they are written.
            settings: Fields of this class.
        """
        from toolwire.local import Local

        source = Local(fspath(model), settings.get("format"), constrain=constrain)
        return cls(source=source, model=fspath(model), **settings)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | dict[str, Any] | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer tools. `tool_choice` is "auto", "none", "any" (or "required"), or a tool's name."""
        offered = read_tools(bound_dict(tool, strict) for tool in tools)
        if choice := read_choice(tool_choice, offered):
            kwargs["tool_choice"] = choice_dict(choice)
        return self.bind(tools=list(map(tool_dict, offered)), **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        include_raw: bool = False,
        method: str | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """A runnable that returns `schema`, or raises `OutputParserException`.

        Left out, `method` is "json_schema" where the server is known to enforce a schema, and otherwise
        "function_calling", which works on every source. A source that is no server always answers by a call.
        """
        setup = self._core().setup(self.model)
        if self.source and schema is not None:
            method = "function_calling" if method in (None, "json_schema", "json_mode") else method
        return structured_output(
            self,
            schema,
            method=method or default_method(setup, self.model, self.profile or {}),
            include_raw=include_raw,
            strict=strict,
            needs_strict=closed_maker_at(setup.provider, self.model) == "openai",
            **kwargs,
        )

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        with called_with(config or {}):
            return super().invoke(_lossless(input), config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        with called_with(config or {}):
            return await super().ainvoke(_lossless(input), config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        config = _with_run_id(config)
        chunks: Any = super().stream(_lossless(input), config.copy(), **kwargs)
        with closing(chunks):
            with called_with(config):  # The turn starts with the first chunk.
                first = next(chunks)
            yield first
            yield from chunks

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        config = _with_run_id(config)
        chunks: Any = super().astream(_lossless(input), config.copy(), **kwargs)
        async with aclosing(chunks):
            with called_with(config):
                first = await anext(chunks)
            yield first
            async for chunk in chunks:
                yield chunk

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """An estimate from the length of the text, with no tokenizer to download."""
        return count_tokens_approximately(messages, tools=[bound_dict(tool) for tool in tools or ()])

    @property
    def _default_config(self) -> dict[str, Any]:
        """LangChain's middleware for tool search on the server reads here whose search tool to add."""
        api = self._core().setup(self.model).provider.api
        return {"model_provider": {"responses": "openai", "messages": "anthropic"}.get(api)}

    def generate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        kwargs["run_id"] = kwargs.get("run_id") or uuid7()
        with called_with(_config_of(callbacks, kwargs)):
            return restore_invalid_calls(super().generate(messages, stop, callbacks, **kwargs))

    async def agenerate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        kwargs["run_id"] = kwargs.get("run_id") or uuid7()
        with called_with(_config_of(callbacks, kwargs)):
            return restore_invalid_calls(await super().agenerate(messages, stop, callbacks, **kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        call = self._begin(messages, stop, kwargs, live=False)
        listener = (
            run_manager if run_manager and self.streaming and _wants_tokens(run_manager.handlers) else None
        )
        with closing(call.chunks(wants_chunks=listener is not None)) as chunks:
            for chunk in chunks:
                assert listener
                listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=to_ai_message(call.turn.reply))])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        call = self._begin(messages, stop, kwargs, live=False)
        listener = (
            run_manager if run_manager and self.streaming and _wants_tokens(run_manager.handlers) else None
        )
        async with aclosing(call.achunks(wants_chunks=listener is not None)) as chunks:
            async for chunk in chunks:
                assert listener
                await listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=to_ai_message(call.turn.reply))])

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        call = self._begin(messages, stop, kwargs, live=True)
        yield from call.chunks(wants_chunks=True)
        yield from closing_chunks(to_ai_message(call.turn.reply))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        call = self._begin(messages, stop, kwargs, live=True)
        async with aclosing(call.achunks(wants_chunks=True)) as chunks:
            async for chunk in chunks:
                yield chunk
        for chunk in closing_chunks(to_ai_message(call.turn.reply)):
            yield chunk

    def _begin(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any], live: bool
    ) -> "_Call":
        if messages and all(message.type == "tool" for message in messages):
            raise UsageError(HISTORY_REPLACED)
        given = {name: value for name, value in {**kwargs, "stop": stop}.items() if value is not None}
        if given.get("n", 1) != 1:
            raise UsageError("ChatToolwire reads one reply a request; use batch() in place of n=.")
        tools = read_tools(
            tool if isinstance(tool, dict) else bound_dict(tool) for tool in given.pop("tools", ())
        )
        choice = read_choice(given.pop("tool_choice", None), tools)
        answer = read_tools([given.pop("answer_tool")])[0] if "answer_tool" in given else None
        raise_on_failure = given.pop("raise_on_failure", self.reask > 0)
        progress = ProgressReporter(self.on_progress, to_graph=self.stream_progress)
        tracking = Tracking(thread=thread_of_call())
        turn = Turn(
            self._core(),
            Request(
                read_history(messages), tools, choice, given, live=live, answer=answer, tracking=tracking
            ),
            report=self.on_repair or unreported,
            wants_progress=progress.has_listener,
            raise_on_failure=raise_on_failure,
        )
        return _Call(
            turn, progress, TryReporter(self, messages, partial(self._get_ls_params, stop, **kwargs))
        )


@dataclass
class _Call:
    """One turn, with those who are told of it. A chunk costs many times the decoding of its delta, so chunks
    are built only on request."""

    turn: Turn
    progress: ProgressReporter
    tries: TryReporter

    def chunks(self, *, wants_chunks: bool) -> Generator[ChatGenerationChunk, None, None]:
        with model_errors(), closing(self.turn.events()) as batches:
            for event in chain.from_iterable(batches):
                if isinstance(event, (TextDelta, ReasoningDelta)):
                    if wants_chunks:
                        yield live_chunk(event)
                elif isinstance(event, CallProgress):
                    self.progress.report(event)
                elif isinstance(event, EarlierTry):
                    self.tries.report(event.reply)
        self.progress.report(None)

    async def achunks(self, *, wants_chunks: bool) -> AsyncGenerator[ChatGenerationChunk, None]:
        with model_errors():
            async with aclosing(self.turn.aevents()) as batches:
                async for events in batches:
                    for event in events:
                        if isinstance(event, (TextDelta, ReasoningDelta)):
                            if wants_chunks:
                                yield live_chunk(event)
                        elif isinstance(event, CallProgress):
                            await self.progress.areport(event)
                        elif isinstance(event, EarlierTry):
                            await self.tries.areport(event.reply)
        await self.progress.areport(None)


def _wants_tokens(handlers: Sequence[BaseCallbackHandler]) -> bool:
    ignoring = BaseCallbackHandler.on_llm_new_token
    return any(getattr(type(handler), "on_llm_new_token", None) is not ignoring for handler in handlers)


def _with_run_id(config: RunnableConfig | None) -> RunnableConfig:
    config = ensure_config(config)
    return {**config, "run_id": config.get("run_id") or uuid7()}


def _config_of(callbacks: Callbacks, arguments: dict[str, Any]) -> RunnableConfig:
    tags, metadata = arguments.get("tags") or [], arguments.get("metadata") or {}
    return {"callbacks": callbacks, "tags": tags, "metadata": metadata, "run_id": arguments["run_id"]}


def _lossless(input: LanguageModelInput) -> LanguageModelInput:
    """Convert dict messages here, since LangChain raises on broken arguments and drops calls' signatures."""
    has_dicts = isinstance(input, list) and not all(
        issubclass(kind, BaseMessage) for kind in set(map(type, input))
    )
    return convert_history(input, stable_ids=True) if has_dicts else input
