"""The embedded model as a source: a request to a prompt, and tokens to chunks."""

import threading
from collections.abc import Generator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from toolwire.errors import UsageError
from toolwire.formats import Format, format_for, resolve_format, write_prompt
from toolwire.models.source import Reading, Request, Source
from toolwire.wire.catalog import UNKNOWN
from toolwire.wire.content import text_of

if TYPE_CHECKING:
    from toolwire.models.local.engine import Engine

_PACKAGES = ("torch", "transformers", "llguidance")
_PROMPT_TAIL_CHARS = 200


class Local(Source):
    provider = replace(UNKNOWN, name="local", system_rule="first", developer_role=False, id_rule="nine")
    writes_tools = True

    def __init__(self, model: str, format: str | Format | None, *, constrain: bool) -> None:
        if missing := [package for package in _PACKAGES if find_spec(package) is None]:
            raise UsageError(
                f"The embedded model needs the extra 'local' ({missing[0]} is missing): "
                'run `uv run --extra local ...` or `pip install ".[local]"` in the checkout.'
            )
        self._model = model
        self._format = resolve_format(format or format_for(model) or "hermes")
        self._constrain = constrain
        self._loading = threading.Lock()
        self._engine: Engine | None = None

    def identity(self) -> dict[str, Any]:
        return {"provider": "local", "constrain": self._constrain}

    def stream(self, request: Request) -> Generator[Any, None, None]:
        from toolwire.models.local.generation import Generation

        engine = self._loaded()
        messages = write_prompt(self._format, request.messages, request.tools, request.tool_choice)
        prompt = engine.render([{**message, "content": text_of(message["content"])} for message in messages])
        yield Reading(self._format, prompt[-_PROMPT_TAIL_CHARS:])

        generation = Generation(engine, prompt, request)
        yield from generation.texts()
        yield {"choices": [{"finish_reason": generation.finish_reason}], "usage": generation.usage()}

    def _loaded(self) -> "Engine":
        with self._loading:
            if self._engine is None:
                from toolwire.models.local.engine import Engine

                self._engine = Engine(self._model)
            return self._engine
