"""`ChatToolwire`: a LangChain chat model on any source."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool

from toolwire.client.turn import Turn
from toolwire.conversation import Request
from toolwire.deltas import NativePart
from toolwire.errors import UsageError
from toolwire.events import CallProgress
from toolwire.formats import Format
from toolwire.history.reading import read_history
from toolwire.history.repair import HISTORY_REPLACED, unreported
from toolwire.langchain.chunks import closing_chunks, live_chunk, restore_invalid_calls
from toolwire.langchain.faults import model_errors
from toolwire.langchain.messages import convert_history, to_ai_message
from toolwire.langchain.progress import ProgressReporter
from toolwire.langchain.settings import Settings
from toolwire.langchain.sources import StreamFunction, WrappedModel
from toolwire.langchain.structured import structured_output
from toolwire.langchain.tools import bound_dict
from toolwire.tools import choice_dict, read_choice, read_tools, tool_dict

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
        turn, progress = self._turn(messages, stop, kwargs, live=False)
        listener = run_manager if run_manager and run_manager.handlers and self.streaming else None
        with closing(self._chunks(turn, progress, heard=listener is not None)) as chunks:
            for chunk in chunks:
                assert listener
                listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=to_ai_message(turn.reply))])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        turn, progress = self._turn(messages, stop, kwargs, live=False)
        listener = run_manager if run_manager and run_manager.handlers and self.streaming else None
        async with aclosing(self._achunks(turn, progress, heard=listener is not None)) as chunks:
            async for chunk in chunks:
                assert listener
                await listener.on_llm_new_token(chunk.text, chunk=chunk)
        return ChatResult(generations=[ChatGeneration(message=to_ai_message(turn.reply))])

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        turn, progress = self._turn(messages, stop, kwargs, live=True)
        yield from self._chunks(turn, progress, heard=True)
        yield from closing_chunks(to_ai_message(turn.reply))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        turn, progress = self._turn(messages, stop, kwargs, live=True)
        async with aclosing(self._achunks(turn, progress, heard=True)) as chunks:
            async for chunk in chunks:
                yield chunk
        for chunk in closing_chunks(to_ai_message(turn.reply)):
            yield chunk

    def _chunks(
        self, turn: Turn, progress: ProgressReporter, *, heard: bool
    ) -> Generator[ChatGenerationChunk, None, None]:
        """Run the turn. A chunk costs many times the decoding of its delta, so one is built only if heard."""
        with model_errors(), closing(turn.events()) as batches:
            for event in chain.from_iterable(batches):
                if isinstance(event, CallProgress):
                    progress.report(event)
                elif heard and not isinstance(event, NativePart):
                    yield live_chunk(event)
        progress.report(None)

    async def _achunks(
        self, turn: Turn, progress: ProgressReporter, *, heard: bool
    ) -> AsyncGenerator[ChatGenerationChunk, None]:
        with model_errors():
            async with aclosing(turn.aevents()) as batches:
                async for events in batches:
                    for event in events:
                        if isinstance(event, CallProgress):
                            await progress.areport(event)
                        elif heard and not isinstance(event, NativePart):
                            yield live_chunk(event)
        await progress.areport(None)

    def _turn(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any], live: bool
    ) -> tuple[Turn, ProgressReporter]:
        if messages and all(message.type == "tool" for message in messages):
            raise UsageError(HISTORY_REPLACED)
        given = {name: value for name, value in {**kwargs, "stop": stop}.items() if value is not None}
        if given.get("n", 1) != 1:
            raise UsageError("ChatToolwire reads one reply a request; use batch() in place of n=.")
        tools = read_tools(
            tool if isinstance(tool, dict) else bound_dict(tool) for tool in given.pop("tools", ())
        )
        choice = read_choice(given.pop("tool_choice", None), tools)
        hands_back = given.pop("hands_back", False) or not self.reask
        progress = ProgressReporter(self.on_progress)
        turn = Turn(
            self._core(),
            Request(read_history(messages), tools, choice, given, live=live),
            report=self.on_repair or unreported,
            wants_progress=progress.is_heard,
            hands_back=hands_back,
        )
        return turn, progress


def _lossless(input: LanguageModelInput) -> LanguageModelInput:
    """LangChain's own reading of dicts raises on broken arguments, and drops calls' signatures."""
    has_dicts = isinstance(input, list) and not all(
        issubclass(kind, BaseMessage) for kind in set(map(type, input))
    )
    return convert_history(input, stable_ids=True) if has_dicts else input
