"""What `ChatToolwire` asks of whatever produces a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass, field
from typing import Any

from toolwire.formats import Format
from toolwire.limits import DEFAULT_LIMITS, Limits
from toolwire.models.bridge import in_thread
from toolwire.wire.catalog import UNKNOWN
from toolwire.wire.providers import Provider

ToolChoice = str | dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class Request:
    """One request, in OpenAI's shapes.

    Attributes:
        options: The other fields of the body, such as `temperature`.
        live: Someone sees the reply as it arrives.
        raise_if_no_call: Whether a forced choice that is ignored every time raises, or gives the last reply.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = None
    options: dict[str, Any] = field(default_factory=dict)
    limits: Limits = DEFAULT_LIMITS
    live: bool = False
    raise_if_no_call: bool = True


@dataclass(frozen=True, slots=True)
class Reading:
    """How a reply's text is to be read. A source that knows best yields one ahead of its chunks."""

    format: Format | None
    prompt_tail: str = ""
    leaked: bool = False


class Source(ABC):
    """Turns a request into chunks.

    Attributes:
        provider: The rules that its requests follow.
        writes_tools: It puts tools into the prompt itself, and so yields a `Reading` first.
        signals_finish: A stream without a finish reason or `DONE` was cut off.
    """

    provider: Provider = UNKNOWN
    writes_tools = False
    signals_finish = False

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What tells this source from any other in a cache key or a trace. Holds no secret."""

    @abstractmethod
    def stream(self, request: Request) -> Generator[Any, None, None]:
        """The chunks of one reply."""

    def astream(self, request: Request) -> AsyncGenerator[Any, None]:
        return in_thread(self.stream(request))

    def redact(self, text: str) -> str:
        """`text` without the secrets that this source knows."""
        return text
