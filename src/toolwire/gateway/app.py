"""The gateway's routes, and the way of one request through it."""

import time
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, TypeVar, cast
from urllib.parse import quote

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from toolwire.client.faults import Fault
from toolwire.client.http import ASYNC_TRANSPORT, in_own_thread
from toolwire.client.model import Model
from toolwire.client.turn import Turn
from toolwire.core.conversation import Api, Json, Message, Request, Tracking
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import Repair, unsigned
from toolwire.core.history.tokens import estimate
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.rules.asking import gave_up, judge
from toolwire.gateway.access import LOOPBACK, check_hosts, check_key, parse_body, read_body
from toolwire.gateway.chat import ChatWriter, read_chat
from toolwire.gateway.delivery import Delivery, send_json, with_request_id
from toolwire.gateway.errors import ErrorResponse, as_error_response
from toolwire.gateway.incoming import Incoming, in_shape, picked
from toolwire.gateway.messages import MessagesWriter, read_messages
from toolwire.gateway.metrics import Metrics, Record, logger
from toolwire.gateway.responses import ResponsesWriter, read_responses
from toolwire.gateway.upstreams import AiohttpTransport, Upstream, Upstreams, count_at_server
from toolwire.gateway.writer import UNNAMED, ReplyWriter, new_id
from toolwire.hooks.plan import Middleware
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.messages import model_errors
from toolwire.middleware.model_runs import model_run
from toolwire.recording.file import Recorder

_Result = TypeVar("_Result")
_CLIENT_LEFT = 499
# The work on a body this long is done in a thread, so that other requests are served meanwhile.
_LARGE_BYTES = 256_000
_LEFT_OUT_HEADER = "x-toolwire-left-out"
# OpenAI's SDK expects "/v1" in its base URL, and Anthropic's adds it. Both work here with it or without.
_PREFIXES = ("/v1", "/v1/v1", "")
# Fields that choose a model. OpenRouter and LiteLLM read the last two as fallback models, through which a
# client could reach models that the operator has not named.
_MODEL_FIELDS = ("model", "models", "fallbacks")
_READERS: dict[Api, Callable[[Json], Incoming]] = {
    "chat": read_chat,
    "responses": read_responses,
    "messages": read_messages,
}
_WRITERS: dict[Api, Callable[[Incoming], ReplyWriter]] = {
    "chat": ChatWriter,
    "responses": ResponsesWriter,
    "messages": MessagesWriter,
}


def create_app(
    model: ChatToolwire | Mapping[str, ChatToolwire],
    *,
    middleware: Sequence[Middleware] = (),
    any_model: bool = False,
    key: str | None = None,
    hosts: Collection[str] | None = LOOPBACK,
    record: str | PathLike[str] | None = None,
) -> Starlette:
    """An ASGI app that serves `model` in chat completions, Responses and Messages.

    Args:
        model: One that answers to any name, or several by name. A name may be a glob, such as
            "claude-*haiku*", and the first match wins.
        middleware: Its model hooks run on each request.
        any_model: Pass each request's model name on to the server, in place of the one `model`'s own.
        key: What callers have to send as their API key.
        hosts: The names that `Host` and `Origin` may have. None allows any, and so does a `key` alone.
        record: A file that gets each exchange with a model's server, for `replay` and `toolwire compare`.

    Raises:
        UsageError: A middleware needs tools, stored state or a pause.
    """
    if key is not None and not key.strip():
        raise UsageError("The gateway's key is empty.")
    upstreams = Upstreams(model, middleware, any_model)
    hosts = None if key and hosts is LOOPBACK else hosts
    gateway = _Gateway(upstreams, key.strip() if key else None, hosts, Recorder(record) if record else None)
    posts = {PROTOCOLS[api].path: _Route(gateway, api, gateway.complete) for api in _READERS}
    posts["/messages/count_tokens"] = _Route(gateway, "messages", gateway.count)
    routes = [Route("/metrics", gateway.metrics), Route("/health", gateway.health)]
    for prefix in _PREFIXES:
        routes += (Route(prefix + path, route, methods=["POST"]) for path, route in posts.items())
        routes.append(Route(f"{prefix}/models", gateway.models))
        routes.append(Route(prefix + "/models/{name:path}", gateway.model))
    app = Starlette(routes=routes, exception_handlers={ErrorResponse: _refuse})
    app.state.longest_timeout = upstreams.longest_timeout
    return app


class _Gateway:
    def __init__(
        self, upstreams: Upstreams, key: str | None, hosts: Collection[str] | None, recorder: Recorder | None
    ) -> None:
        self._upstreams = upstreams
        self._key = key
        self._hosts = hosts
        self._metrics = Metrics()
        self._on_response = recorder.watch if recorder else None

    async def health(self, http: HttpRequest) -> Response:
        check_hosts(http.headers, self._hosts)
        return JSONResponse({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        self._admit(http)
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, http: HttpRequest) -> Response:
        """List the models, in a shape that OpenAI's and Anthropic's SDKs and Codex all read."""
        self._admit(http)
        data = [_model_entry(name) for name in await self._upstreams.names()]
        return JSONResponse({"object": "list", "data": data, "has_more": False, "models": []})

    async def model(self, http: HttpRequest) -> Response:
        """Describe one model. Any name that a request may use is found, also one that only matches a glob."""
        self._admit(http)
        name = http.path_params["name"]
        if not name:
            return await self.models(http)
        self._upstreams.chosen_by(name)
        if self._upstreams.any_model and {name, f"{name}:latest"}.isdisjoint(await self._upstreams.names()):
            raise ErrorResponse(404, f"There is no model {name[:100]!r}.", "unknown_model", "model_not_found")
        return JSONResponse(_model_entry(name))

    async def serve(self, api: Api, work: "_Work", scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one POST: read it, run `work`, send the result or the error, and log it."""
        record = Record(api, new_id("req"))
        delivery = request = None
        send = with_request_id(send, record.id)
        usual_transport = ASYNC_TRANSPORT.set(AiohttpTransport)
        try:
            upstream, incoming = await self._read(api, HttpRequest(scope, receive))
            request = incoming.request
            record.model = request.model or UNNAMED
            writer = await _run(request, _WRITERS[api], incoming)
            delivery = Delivery(writer, receive, send, upstream.timeout)
            if (document := await delivery.run(work(upstream, delivery, record))) is None:
                raise ClientDisconnect
            await delivery.succeed(document)
        except ClientDisconnect:
            record.status = _CLIENT_LEFT
        except Exception as error:
            error_response = as_error_response(error, request, record.model)
            record.status = error_response.status
            record.faults[f"failed_{error_response.kind}"] += 1
            if isinstance(error, Fault) and error.request_id:
                record.notes["server_id"] = str(error.request_id)
            if error_response.kind == "internal":
                logger.exception("The request %s failed inside the gateway.", record.id)
            if delivery:
                await delivery.fail(error_response)
            else:
                await send_json(send, error_response.status, error_response.document(api))
        finally:
            ASYNC_TRANSPORT.reset(usual_transport)
            self._metrics.keep(record)

    async def complete(self, upstream: Upstream, delivery: Delivery, record: Record) -> Json:
        request, hooked = delivery.writer.incoming.request, upstream.hooked
        ask = partial(self._ask, delivery, record)
        if hooked:
            request = replace(request, live=request.live and not hooked.holds_back)
            reply = await hooked.reply_to(request, ask, record.id)
            _require_usable(reply, delivery.writer)  # A hook may have changed or replaced the model's reply.
        else:
            reply = await ask(upstream.model, request)
        if len(record.usages) > 1 and reply.usage:
            # Output is summed over all attempts. Input is not, since clients read it as the context's size.
            output_tokens = sum(usage["output_tokens"] for usage in record.usages)
            reply = replace(reply, usage={**reply.usage, "output_tokens": output_tokens})
        return await _run(request, delivery.writer.finish, reply)

    async def count(self, upstream: Upstream, delivery: Delivery, record: Record) -> Json:
        """Count a request's tokens at its server, or else estimate them.

        With middleware the server is never asked, since it would get text that the middleware might redact.
        """
        record.api = "count_tokens"
        incoming = delivery.writer.incoming
        request = incoming.request = replace(incoming.request, live=False)
        counted = None if upstream.hooked else await count_at_server(upstream.model, request)
        return {"input_tokens": counted or await _run(request, estimate, request.messages, request.tools)}

    def _admit(self, http: HttpRequest) -> None:
        check_hosts(http.headers, self._hosts)
        check_key(http.headers, self._key)

    async def _read(self, api: Api, http: HttpRequest) -> tuple[Upstream, Incoming]:
        self._admit(http)
        body = await read_body(http)
        is_large = len(body) >= _LARGE_BYTES
        incoming = await in_own_thread(partial(_parsed, api, body)) if is_large else _parsed(api, body)
        upstream = self._upstreams.chosen_by(incoming.request.model)
        options = incoming.request.options
        if not self._upstreams.any_model:
            for name in _MODEL_FIELDS:
                options.pop(name, None)
            if upstream.model.name:
                options["model"] = upstream.model.name
        if api == "messages" and (betas := http.headers.getlist("anthropic-beta")):
            incoming.add_native_option("extra_headers", {"anthropic-beta": ",".join(betas)})
        incoming.request = replace(incoming.request, handling=incoming.relayed.handling(is_large=is_large))
        return upstream, incoming

    async def _ask(self, delivery: Delivery, record: Record, model: Model, request: Request) -> Message:
        """Run one turn of the model. If the request is live, its text goes to the client as it arrives."""

        def report(repair: Repair) -> None:
            record.add_repair(repair)
            if "left_out" in record.notes:
                delivery.headers[_LEFT_OUT_HEADER] = quote(
                    record.notes["left_out"][:500], " ", errors="replace"
                )

        request = replace(request, tracking=Tracking(record.id, on_response=self._on_response))
        turn = Turn(model, request, report=report)
        writer = delivery.writer
        record.model = request.model or model.name or UNNAMED
        try:
            with model_run(record.model), model_errors():
                async with aclosing(turn.aevents()) as batches:
                    async for events in batches:
                        if request.live and writer.add(events):
                            record.first_output_at = record.first_output_at or time.monotonic()
                            await delivery.flush()
        finally:
            record.faults.update(f"asked_again_{cause}" for cause in turn.causes)
            record.usages += turn.usages
        _require_usable(turn.reply, writer)
        record.add_reply(turn.reply)
        return turn.reply


_Work = Callable[[Upstream, Delivery, Record], Coroutine[Any, Any, Json]]


@dataclass
class _Route:
    """An endpoint as a class, so that Starlette treats it as an ASGI app and passes the raw connection."""

    gateway: _Gateway
    api: Api
    work: _Work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.gateway.serve(self.api, self.work, scope, receive, send)


def _model_entry(name: str) -> Json:
    fields = {"object": "model", "type": "model", "created": 0, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, "display_name": name, "owned_by": "toolwire", **fields}


def _parsed(api: Api, body: bytearray) -> Incoming:
    try:
        return _READERS[api](in_shape(parse_body(body), dict[str, Any]))
    except MISSHAPEN as error:
        raise UsageError(f"The body is not in the shape of a {api} request ({error!r}).") from None


async def _run(request: Request, work: Callable[..., _Result], *args: Any) -> _Result:
    """Work that grows with the request is done in a thread if the request is large."""
    if request.handling.is_large:
        return cast("_Result", await in_own_thread(partial(work, *args)))
    return work(*args)


def _require_usable(reply: Message, writer: ReplyWriter) -> None:
    """Raise if the client would get an empty reply, or one with invalid calls."""
    if not writer.is_native_reply(reply):  # Judge it without the parts that this client's protocol lacks.
        reply = replace(unsigned(reply), provider_fields=picked(reply.provider_fields, ["refusal"]))
    reply = replace(reply, metadata={"finish_reason": "stop", **reply.metadata})  # A hook's reply has none.
    if (flaw := judge(reply, writer.incoming.request)) and flaw.cause in ("empty", "invalid_calls"):
        raise gave_up(flaw, [])


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    error_response = as_error_response(error)
    return JSONResponse(error_response.document("chat"), error_response.status)
