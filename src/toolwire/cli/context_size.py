"""Learns how many tokens a model's context holds."""

from toolwire.client.endpoint import Endpoint
from toolwire.client.ollama import listed_context
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.settings import core_of


def context_size(model: ChatToolwire) -> int | None:
    """From the model's profile if its provider is hosted, and otherwise from its server."""
    source = core_of(model).source
    if (known := (model.profile or {}).get("max_input_tokens")) or not isinstance(source, Endpoint):
        return known
    return listed_context(source.listed_models(), model.model) or source.facts(model.model).context
