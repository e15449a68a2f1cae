"""`init_chat_model`, and the model that takes its settings from each run's config."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, Literal, Self, cast, overload

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from toolwire.core.conversation import Json
from toolwire.langchain.named import SETTINGS, named_model

Fields = Literal["any"] | Sequence[str]
_MOST_MODELS = 32


@dataclass(repr=False, eq=False)
class ConfigurableModel(Runnable[LanguageModelInput, Any]):
    """Chooses its model in each run, and repeats on it what was done to this one, such as `bind_tools`."""

    defaults: Json
    fields: frozenset[str]
    prefix: str
    steps: tuple[Callable[[Any], Any], ...] = ()
    # A model remembers what its server refused, so it is kept for the next run.
    built: deque[tuple[Json, BaseChatModel]] = field(default_factory=lambda: deque(maxlen=_MOST_MODELS))

    def __getattr__(self, name: str) -> Any:
        """The default model's attributes, such as `profile`."""
        if name.startswith("__") or not vars(self).get("defaults", {}).get("model"):
            raise AttributeError(f"{name} belongs to a model, and this one is chosen only when it runs.")
        return getattr(self._chosen(None), name)

    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return replace(self, steps=(*self.steps, methodcaller("bind_tools", *args, **kwargs)))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Self:
        return replace(self, steps=(*self.steps, methodcaller("with_structured_output", *args, **kwargs)))

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> Self:
        """The model's settings become defaults, so that a key stays out of the config that traces show."""
        given: Any = {**(config or {}), **kwargs}
        loose = {key: given.pop(key) for key in list(given) if key not in RunnableConfig.__annotations__}
        values = loose | given.get("configurable", {})
        settings = self._settings_in({"configurable": values})
        others = {key: value for key, value in values.items() if not self._field(key)}
        step = methodcaller("with_config", {**given, "configurable": others})
        return replace(self, defaults=self.defaults | settings, steps=(*self.steps, step))

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._chosen(config).invoke(input, config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return await self._chosen(config).ainvoke(input, config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return self._chosen(config).stream(input, config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        return self._chosen(config).astream(input, config, **kwargs)

    def _field(self, key: str) -> str | None:
        name = key.removeprefix(self.prefix)
        return name if key.startswith(self.prefix) and name in self.fields else None

    def _settings_in(self, config: RunnableConfig) -> Json:
        given = config.get("configurable", {})
        return {name: given[key] for key in given if (name := self._field(key))}

    def _chosen(self, config: RunnableConfig | None) -> Runnable[Any, Any]:
        settings = self.defaults | self._settings_in(ensure_config(config))
        model: Any = next((model for known, model in tuple(self.built) if known == settings), None)
        if model is None:
            self.built.append((settings, model := named_model(**settings)))
        for step in self.steps:
            model = step(model)
        return cast("Runnable[Any, Any]", model)


@overload
def init_chat_model(
    model: str,
    *,
    model_provider: str | None = None,
    configurable_fields: None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> BaseChatModel: ...


@overload
def init_chat_model(
    model: str | None = None,
    *,
    model_provider: str | None = None,
    configurable_fields: Fields | None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> ConfigurableModel: ...


def init_chat_model(
    model: str | None = None,
    *,
    model_provider: str | None = None,
    configurable_fields: Fields | None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> BaseChatModel | ConfigurableModel:
    """LangChain's `init_chat_model`, which gives a `ChatToolwire` for an open model.

    GPT, the o-series, Claude and Gemini get LangChain's own model. So does a provider that toolwire does
    not speak, or that a variable such as `OPENAI_PROXY` or `LANGSMITH_GATEWAY` reroutes.

    Args:
        model: Such as "deepseek:deepseek-flash" or "ollama:qwen3:8b". Left out, each run's config names it.
        model_provider: The provider, if `model` does not start with it.
        configurable_fields: The settings that a run's `configurable` may set. "any" also lets it choose the
            address that gets your key, so use that only for a config that you trust.
        config_prefix: With "writer", a run sets `writer_model`.
        kwargs: Settings, by `ChatToolwire`'s names or by those of LangChain's integrations.
    """
    if model and not configurable_fields:
        return named_model(model, model_provider, **kwargs)
    named = {"model": model, "model_provider": model_provider}
    fields = SETTINGS if configurable_fields == "any" else configurable_fields or named
    prefix = f"{config_prefix.removesuffix('_')}_" if config_prefix else ""
    return ConfigurableModel(
        kwargs | {name: value for name, value in named.items() if value}, frozenset(fields), prefix
    )
