"""A request's tokens as its server counts them."""

from dataclasses import replace

from toolwire.client.endpoint import Endpoint
from toolwire.client.model import Model, Workaround
from toolwire.client.request import fit_request, request_body
from toolwire.core.conversation import Request
from toolwire.core.history.repair import unreported

_COUNTING_PATHS = {"messages": "/count_tokens", "responses": "/input_tokens"}
# They count in Messages, whatever protocol their replies are asked for in.
_COUNT_IN_MESSAGES = ("vllm", "sglang", "llamacpp")
_COUNTED_FIELDS = (
    *("model", "messages", "system", "input", "instructions", "tools", "tool_choice"),
    *("thinking", "context_management", "output_config"),
)


async def servers_count(model: Model, request: Request) -> int | None:
    """None if the server has no way to count, or fails."""
    source, provider = model.source, model.setup(request.model or model.name).provider
    api = "messages" if provider.name in _COUNT_IN_MESSAGES else provider.api
    if not isinstance(source, Endpoint) or api not in _COUNTING_PATHS:
        return None
    request, setup = model.prepare(replace(request, live=False), Workaround(api=api))
    sent = fit_request(request, source, setup, unreported).request
    body = {
        name: value for name, value in request_body(sent, setup.provider).items() if name in _COUNTED_FIELDS
    }
    answer = await source.post_below(api, _COUNTING_PATHS[api], body, sent.options.get("extra_headers", {}))
    count = answer.get("input_tokens") if isinstance(answer, dict) else None
    return count if type(count) is int and count > 0 else None
