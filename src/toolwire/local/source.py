"""The embedded model as a `Source`: it turns a request into a prompt, and the model's tokens into deltas."""

import threading
from contextlib import closing
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from toolwire.client.model import Deltas, Source
from toolwire.client.request import wanted_schema
from toolwire.core.conversation import Request
from toolwire.core.deltas import Ending, TextFormat, TextPiece
from toolwire.core.errors import UsageError
from toolwire.core.protocols.base import read_usage
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.formats import Format, format_for
from toolwire.formats.registry import resolve_format

if TYPE_CHECKING:
    from toolwire.local.constraint import Constraint
    from toolwire.local.engine import LoadedModel
    from toolwire.local.prompting import Prompter

_PACKAGES = ("torch", "transformers", "llguidance")
_PROMPT_TAIL_CHARS = 200


class Local(Source):
    provider = replace(UNKNOWN, name="local", system_rule="first", developer_role=False, id_rule="nine")
    writes_tools = True

    def __init__(self, model: str, format: str | Format | None, *, constrain: bool) -> None:
        super().__init__()
        if missing := [package for package in _PACKAGES if find_spec(package) is None]:
            raise UsageError(
                f"The embedded model needs the extra 'local' ({missing[0]} is missing): "
                'run `uv run --extra local ...` or `pip install ".[local]"` in the checkout.'
            )
        self._model = model
        self._format = resolve_format(format) if format else None
        self._constrain = constrain
        self._loading = threading.Lock()
        self._parts: tuple[LoadedModel, Prompter] | None = None

    def identity(self) -> dict[str, Any]:
        return {"provider": "local", "constrain": self._constrain}

    def with_constraint(self, constrain: bool) -> "Local":
        """A source that shares this one's loaded model and cache."""
        self._loaded()
        twin = copy(self)
        twin._constrain = constrain
        return twin

    def stream(self, request: Request, provider: Provider) -> Deltas:
        from toolwire.local.engine import Generation

        engine, prompter = self._loaded()
        prompt = prompter.write(request, provider)
        tail = prompt[-_PROMPT_TAIL_CHARS:]
        constraint = _constraint(engine, prompter.format, request, tail) if self._constrain else None
        yield [TextFormat(prompter.format, tail)]

        generation = Generation(engine, prompt, request, constraint)
        with closing(generation.texts()) as texts:
            for text in texts:
                yield [TextPiece(text)]
        ending = Ending(generation.finish_reason)
        read_usage(ending, generation.usage())
        yield [ending]

    def _loaded(self) -> "tuple[LoadedModel, Prompter]":
        with self._loading:
            if self._parts is None:
                from toolwire.local.engine import LoadedModel
                from toolwire.local.prompting import Prompter

                engine = LoadedModel(self._model)
                self._parts = engine, Prompter(engine.tokenizer, self._format, format_for(self._model))
            return self._parts


def _constraint(engine: "LoadedModel", format: Format, request: Request, tail: str) -> "Constraint | None":
    from toolwire.local.constraint import Constraint

    if tools := request.allowed_tools:
        return Constraint(engine.vocabulary, format, tools, tail, forced=request.must_call)
    if (schema := wanted_schema(request)) is not None:
        return Constraint(engine.vocabulary, format, [], tail, answer_schema=schema)
    return None
