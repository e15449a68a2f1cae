"""Reads a recorded reply with the code that read it when it arrived."""

from dataclasses import replace

from toolwire.client.attempt import Attempt
from toolwire.client.endpoint import Body, Endpoint
from toolwire.client.faults import Fault, as_fault, error_body, reported
from toolwire.client.http import NO_RESPONSE
from toolwire.client.model import Model, remember
from toolwire.client.request import fit_request, is_call_schema
from toolwire.client.target import locate
from toolwire.core.conversation import Message, Request
from toolwire.core.errors import LimitError, StreamError
from toolwire.core.history.repair import unreported
from toolwire.core.providers import PROVIDERS
from toolwire.formats.registry import format_names, resolve_format
from toolwire.recording.file import Recorded


class ReplyReader:
    """Reads the replies of one recording, in order. It sends nothing."""

    def __init__(self) -> None:
        self._models: dict[str, Model] = {}

    def read(self, exchange: Recorded, asked: Request) -> Message:
        """The reply with its calls checked. Raises `Fault` if the request failed or the reply broke off."""
        attempt = self._attempt(exchange, asked)
        try:
            _feed(attempt, exchange)
        except (Fault, StreamError, LimitError) as error:
            if (fault := as_fault(error)).kind != "unparsed_call":
                raise fault from None
            attempt.reject(fault)
        return attempt.finish()

    def _attempt(self, exchange: Recorded, asked: Request) -> Attempt:
        model, name = self._model(exchange), str(exchange.request.get("model", ""))
        request, setup = replace(asked, options=asked.options | {"model": name}), model.setup(name)
        # Reading needs the tools' names as they were sent, and none of the fitted history.
        fitted = fit_request(replace(request, messages=[]), model.source, setup, unreported)
        fitted.constraint = "schema" if is_call_schema(exchange.request) else None
        return Attempt(model.source, request, setup, fitted)

    def _model(self, exchange: Recorded) -> Model:
        key = f"{exchange.provider} {exchange.format} {exchange.url}"
        if known := self._models.get(key):
            return known
        source = Endpoint(locate(PROVIDERS.get(exchange.provider), exchange.url), None, {}, (), None)
        # A format of the user's own is known only to the program that made the recording.
        name = exchange.format if exchange.format in format_names() else "auto"
        model = Model(source=source, format=resolve_format(name) if exchange.format else None)
        return remember(self._models, key, model)


def _feed(attempt: Attempt, exchange: Recorded) -> None:
    if exchange.status == NO_RESPONSE:
        raise Fault(f"No response came ({exchange.body}).", "connection")
    if exchange.has_failed:
        raise reported("The server", error_body(exchange.body), exchange.status, provider=exchange.provider)
    body = Body(exchange.content_type, attempt.request.limits, None, is_error=False)
    for deltas in body.feed(exchange.body.encode(errors="surrogateescape")):
        attempt.add(deltas)
    if exchange.broken and not body.is_over:
        raise Fault("The connection broke in the middle of the reply.", "connection")
    attempt.add(body.end())
