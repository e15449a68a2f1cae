"""The settings of `ChatToolwire`, and the source and reading that follow from them."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel, LangSmithParams
from pydantic import AliasChoices, ConfigDict, Field, InstanceOf, PrivateAttr, SecretStr, ValidationError

from toolwire.errors import UsageError
from toolwire.events import CallProgress
from toolwire.formats import Format, format_for
from toolwire.formats.registry import resolve_format
from toolwire.limits import DEFAULT_LIMITS, Limits
from toolwire.models.address import locate
from toolwire.models.secrets import hide, secrets_among
from toolwire.models.source import Reading, Source
from toolwire.wire.catalog import for_model
from toolwire.wire.pairing import Repair
from toolwire.wire.providers import Provider

if TYPE_CHECKING:
    from toolwire.models.clients import Clients

_SAMPLING = (
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "max_tokens",
    "seed",
    "stop",
    "reasoning_effort",
)
_DEFAULT_RETRIES = 2


def _unshown(default: Any = None) -> Any:
    """A field that stays out of dumps, since it is or may hold a secret."""
    return Field(default=default, exclude=True, repr=False)


def _complaint(found: Mapping[str, Any]) -> str:
    name = found["loc"][0] if found["loc"] else "A setting"
    if found["type"] == "extra_forbidden":
        return f"ChatToolwire has no setting {name!r}; a field of the request's body goes in extra_body=."
    return f"{name}: {found['msg']}."


def _masked(options: dict[str, Any]) -> dict[str, Any]:
    """Some gateways take a key in the body. Its hash still tells two models apart in a cache."""
    if not (body := options.get("extra_body")):
        return options
    return {**options, "extra_body": hide(body, secrets_among(body.items()), _digest)}


def _digest(secret: str) -> str:
    return f"[key {sha256(secret.encode()).hexdigest()[:12]}]"


class Settings(BaseChatModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True, hide_input_in_errors=True)

    model: str = Field(default="", validation_alias=AliasChoices("model", "model_name"))
    """The model's name at its server."""
    provider: str | InstanceOf[Provider] | None = None
    """Whose rules requests follow. Left out, it is recognised from `base_url`."""
    base_url: str | None = _unshown()
    api_key: SecretStr | None = _unshown()
    """Left out, it is read from the provider's own variable."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds that may pass without an event. Left out, it is the SDK's 600."""
    max_retries: int | None = Field(default=None, ge=0)
    """Further attempts while nothing has been delivered. Left out, it is 2, or that of your `client`."""
    streaming: bool = True
    """Whether the server is asked for a stream."""
    client: Any = _unshown()
    """Your own `openai.OpenAI` or `openai.AsyncOpenAI`; either serves sync and async calls."""
    async_client: Any = _unshown()
    http_client: Any = _unshown()
    """Your own `httpx2.Client` or `httpx2.AsyncClient`; either serves sync and async calls."""
    http_async_client: Any = _unshown()
    default_headers: dict[str, str] | None = _unshown()
    extra_body: dict[str, Any] | None = _unshown()
    """Fields that are added to each request's body as they are."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_tokens: int | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    seed: int | None = None
    stop: list[str] | str | None = Field(
        default=None, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    reasoning_effort: str | None = None

    format: str | InstanceOf[Format] | None = None
    """Write tools into the prompt, and read calls out of the text, in this format."""
    leaked_calls: bool | str | InstanceOf[Format] = True
    """Read calls and thinking that a server leaves in the text, in the model's format or the one named."""
    prompt_tail: str = ""
    """How the server's prompt ends; "<think>" for a model whose text starts inside thinking."""
    limits: InstanceOf[Limits] = DEFAULT_LIMITS
    on_progress: Callable[[CallProgress], object] | None = _unshown()
    """Called with each piece of a call as it arrives. Provisional: for display only."""
    on_repair: Callable[[Repair], object] | None = _unshown()
    """Called with each repair that is made to a history on its way out."""
    source: InstanceOf[Source] | None = _unshown()
    """Set by `from_stream`, `from_model` and `local`."""

    _clients: "Clients | None" = PrivateAttr(default=None)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(" ".join(map(_complaint, error.errors()))) from None
        if (self.client or self.async_client) and (self.base_url or self.api_key or self.default_headers):
            raise UsageError("With client=, give base_url, api_key and default_headers to that client.")
        if self.streaming:  # LangChain reads an explicit True as "build a chunk per delta, heard or not".
            self.model_fields_set.discard("streaming")
        if self.source is None and not self.model:
            raise UsageError("Give ChatToolwire a model=, or use from_stream, from_model or local.")
        # Mistakes show here, not at the first request.
        self._source(self.model)
        self._reading(self.model)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self._identifying_params.items())

    @property
    def model_name(self) -> str:
        """`model`, under the name that code written for ChatOpenAI reads."""
        return self.model

    @property
    def _llm_type(self) -> str:
        return "toolwire"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        reading = self._reading(self.model)
        formats = (
            {"leaked_calls" if reading.leaked else "format": reading.format.name} if reading.format else {}
        )
        tail = {"prompt_tail": self.prompt_tail} if self.prompt_tail else {}
        return {
            "model": self.model,
            **self._source(self.model).identity(),
            **_masked(self._options()),
            **formats,
            **tail,
        }

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        own_stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return super()._get_ls_params(stop or own_stop, **kwargs)

    def _options(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in (*_SAMPLING, "extra_body")}
        return {name: value for name, value in values.items() if value is not None}

    def _retries(self) -> int:
        if self.max_retries is not None:
            return self.max_retries
        if self.source:  # The user's function may well have retries of its own.
            return 0
        return getattr(self.client or self.async_client, "max_retries", _DEFAULT_RETRIES)

    def _reading(self, model: str) -> Reading:
        if self.format:
            return Reading(resolve_format(self.format), self.prompt_tail)
        if self.leaked_calls is False:
            return Reading(None)
        leaks = format_for(model) or "think" if self.leaked_calls is True else self.leaked_calls
        return Reading(resolve_format(leaks), self.prompt_tail, leaked=True)

    def _source(self, model: str) -> Source:
        if self.source:
            return self.source
        # Imported here so that the other sources do not pay for the openai SDK.
        from toolwire.models.clients import Clients
        from toolwire.models.endpoint import Endpoint

        sdk = self.client or self.async_client
        if sdk is not None and not hasattr(sdk, "chat"):
            raise UsageError(f"client= takes an openai.OpenAI or AsyncOpenAI, not {type(sdk).__name__}.")
        provider, address = locate(self.provider, str(sdk.base_url) if sdk else self.base_url)
        own = (self.client, self.async_client) if sdk else (self.http_client, self.http_async_client)
        key = self.api_key.get_secret_value() if self.api_key is not None else None
        wanted = Clients(provider, address, key, self.default_headers or {}, tuple(filter(None, own)))
        if self._clients is None or self._clients != wanted:  # A copy of this model may have other settings.
            self._clients = wanted
        return Endpoint(
            self._clients, for_model(provider, model), self.timeout, self._retries(), self.streaming
        )
