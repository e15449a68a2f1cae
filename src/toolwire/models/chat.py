"""`ChatToolwire`: a LangChain chat model on any source."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from os import PathLike, fspath
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from toolwire.errors import UsageError
from toolwire.events import CallProgress, Event
from toolwire.formats import Format
from toolwire.models.choice import normalize_choice
from toolwire.models.functions import Function, Model
from toolwire.models.generations import closing_chunks, live_chunk, restore_invalid_calls
from toolwire.models.settings import Settings
from toolwire.models.source import Request
from toolwire.models.structured import structured_output
from toolwire.models.turn import Turn
from toolwire.wire.history import to_openai
from toolwire.wire.langchain import to_langchain
from toolwire.wire.pairing import HISTORY_REPLACED

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class ChatToolwire(Settings):
    """A chat model whose tool calls arrive whole or not at all.

    Example:
        ```python
        ChatToolwire(model="deepseek-chat", provider="deepseek")
        ChatToolwire(model="Qwen/Qwen3-8B", base_url="http://localhost:8000/v1")
        ChatToolwire.from_stream(my_streaming_call)
        ChatToolwire.from_model(text_only_llm, format="hermes")
        ChatToolwire.local()
        ```
    """

    @classmethod
    def from_stream(cls, fn: Callable[..., Any], format: str | Format | None = None, **settings: Any) -> Self:
        """A model on your own streaming call.

        Args:
            fn: Sync or async. Takes `(messages, tools)` as OpenAI dicts, and yields or returns chunks:
                OpenAI dicts, the SDK's objects, LangChain's, or strings. It also gets `tool_choice`
                and settings such as `temperature`, where it has a parameter for them.
            format: For a model that only writes text. Tools then go into the messages, and
                `tools` is empty.
            settings: Fields of this class; `provider=` gives the messages that provider's shape.
        """
        return cls(source=Function(fn), format=format, **settings)

    @classmethod
    def from_model(cls, llm: Runnable[Any, Any], format: str | Format = "hermes", **settings: Any) -> Self:
        """A model with tools on a LangChain model that has no `bind_tools`."""
        return cls(source=Model(llm), format=format, **settings)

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
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        if choice := normalize_choice(tool_choice, schemas):
            kwargs["tool_choice"] = choice
        return self.bind(tools=schemas, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        include_raw: bool = False,
        method: str = "function_calling",
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """A runnable that returns `schema`, or raises `OutputParserException`.

        The default `method` works on every source. "json_schema" and "json_mode" use an endpoint's
        `response_format`; other sources answer them by a call too.
        """
        if self.source and schema is not None and method in ("json_schema", "json_mode"):
            method = "function_calling"
        return structured_output(
            self, schema, method=method, include_raw=include_raw, strict=strict, **kwargs
        )

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return super().invoke(_lossless(input), config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await super().ainvoke(_lossless(input), config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(_lossless(input), config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(_lossless(input), config, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return restore_invalid_calls(super().generate(*args, **kwargs))

    async def agenerate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return restore_invalid_calls(await super().agenerate(*args, **kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        turn = self._turn(messages, stop, kwargs, live=False)
        listener = run_manager if run_manager and run_manager.handlers and self.streaming else None
        with closing(turn.events()) as events:
            for event in events:
                if (chunk := self._deliver(event, listener is not None)) and listener:
                    listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=self._message(turn, kwargs))])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        turn = self._turn(messages, stop, kwargs, live=False)
        listener = run_manager if run_manager and run_manager.handlers and self.streaming else None
        async with aclosing(turn.aevents()) as events:
            async for event in events:
                if (chunk := self._deliver(event, listener is not None)) and listener:
                    await listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=self._message(turn, kwargs))])

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        turn = self._turn(messages, stop, kwargs, live=True)
        with closing(turn.events()) as events:
            for event in events:
                if chunk := self._deliver(event, heard=True):
                    yield chunk
        yield from closing_chunks(self._message(turn, kwargs))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        turn = self._turn(messages, stop, kwargs, live=True)
        async with aclosing(turn.aevents()) as events:
            async for event in events:
                if chunk := self._deliver(event, heard=True):
                    yield chunk
        for chunk in closing_chunks(self._message(turn, kwargs)):
            yield chunk

    def _deliver(self, event: Event, heard: bool) -> ChatGenerationChunk | None:
        """A chunk costs many times the decoding of its delta, so one is built only for a listener."""
        if not isinstance(event, CallProgress):
            return live_chunk(event) if heard else None
        if self.on_progress:
            self.on_progress(event)
        return None

    def _turn(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any], live: bool
    ) -> Turn:
        if messages and all(message.type == "tool" for message in messages):
            raise UsageError(HISTORY_REPLACED)
        given = {name: value for name, value in {**kwargs, "stop": stop}.items() if value is not None}
        if given.get("n", 1) != 1:
            raise UsageError("ChatToolwire reads one reply a request; use batch() in place of n=.")
        options = {**({"model": self.model} if self.model else {}), **self._options(), **given}
        if self.extra_body and "extra_body" in given:
            options["extra_body"] = self.extra_body | given["extra_body"]
        tools = [
            tool if isinstance(tool, dict) else convert_to_openai_tool(tool)
            for tool in options.pop("tools", ())
        ]
        choice = normalize_choice(options.pop("tool_choice", None), tools)
        model = options.get("model", "")
        source = self._source(model)
        provider = self.provider if self.source and self.provider else source.provider
        history = to_openai(messages, provider, on_repair=self.on_repair)
        raise_if_no_call = options.pop("raise_if_no_call", True)
        request = Request(history, tools, choice, options, self.limits, live, raise_if_no_call)
        return Turn(source, request, self._reading(model), self._retries())

    def _message(self, turn: Turn, kwargs: dict[str, Any]) -> AIMessage:
        reply = turn.reply
        reply.model = reply.model or kwargs.get("model") or self.model
        return reply.to_message()


def _lossless(input: LanguageModelInput) -> LanguageModelInput:
    """LangChain's own reading of dicts raises on broken arguments, and drops calls' signatures."""
    return to_langchain(input) if isinstance(input, list) else input
