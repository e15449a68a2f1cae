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
from toolwire.gateway.upstreams import AiohttpTransport, Upstream, Upstreams, servers_count
from toolwire.gateway.writer import UNNAMED, ReplyWriter, new_id
from toolwire.hooks.plan import Middleware
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.messages import model_errors
from toolwire.middleware.model_runs import model_run
from toolwire.recording.file import Recorder

_Result = TypeVar("_Result")
_CLIENT_LEFT = 499
_LARGE_BYTES = (
    256_000  # The work on a body this long is done in a thread, so that others are served meanwhile.
)
_LEFT_OUT_HEADER = "x-toolwire-left-out"
# OpenAI's SDK wants "/v1" in its address, and Anthropic's adds it. Either gets either address.
_PREFIXES = ("/v1", "/v1/v1", "")
# OpenRouter and LiteLLM take the last two for further models, which the operator has not named.
_CHOOSE_MODELS = ("model", "models", "fallbacks")
_SIDES: dict[Api, tuple[Callable[[Json], Incoming], Callable[[Incoming], ReplyWriter]]] = {
    "chat": (read_chat, ChatWriter),
    "responses": (read_responses, ResponsesWriter),
    "messages": (read_messages, MessagesWriter),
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
    gateway = _Gateway(upstreams, key and key.strip(), hosts, Recorder(record) if record else None)
    posts = {PROTOCOLS[api].path: _Route(gateway, api, gateway.complete) for api in _SIDES}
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
        """In a shape that OpenAI's and Anthropic's SDKs and Codex all read."""
        self._admit(http)
        data = [_described(name) for name in await self._upstreams.names()]
        return JSONResponse({"object": "list", "data": data, "has_more": False, "models": []})

    async def model(self, http: HttpRequest) -> Response:
        """Any name that a request could choose a model by is found."""
        self._admit(http)
        name = http.path_params["name"]
        if not name:
            return await self.models(http)
        self._upstreams.chosen_by(name)
        if self._upstreams.any_model and {name, f"{name}:latest"}.isdisjoint(await self._upstreams.names()):
            raise ErrorResponse(404, f"There is no model {name[:100]!r}.", "unknown_model", "model_not_found")
        return JSONResponse(_described(name))

    async def serve(self, api: Api, work: "_Work", scope: Scope, receive: Receive, send: Send) -> None:
        record, delivery, request = Record(api, new_id("req")), None, None
        send = with_request_id(send, record.id)
        usual_transport = ASYNC_TRANSPORT.set(AiohttpTransport)
        try:
            upstream, incoming = await self._read(api, HttpRequest(scope, receive))
            request, record.model = incoming.request, incoming.request.model or UNNAMED
            delivery = Delivery(
                await _run(request, _SIDES[api][1], incoming), receive, send, upstream.timeout
            )
            if (document := await delivery.run(work(upstream, delivery, record))) is None:
                raise ClientDisconnect
            await delivery.succeed(document)
        except ClientDisconnect:
            record.status = _CLIENT_LEFT
        except Exception as error:
            problem = as_error_response(error, request, record.model)
            record.status = problem.status
            record.faults[f"failed_{problem.kind}"] += 1
            if isinstance(error, Fault) and error.request_id:
                record.notes["server_id"] = str(error.request_id)
            if problem.kind == "internal":
                logger.exception("The request %s failed inside the gateway.", record.id)
            await (
                delivery.fail(problem) if delivery else send_json(send, problem.status, problem.document(api))
            )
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
        if (
            len(record.usages) > 1 and reply.usage
        ):  # The input stays the last try's: it is the context's size.
            written = sum(usage["output_tokens"] for usage in record.usages)
            reply = replace(reply, usage={**reply.usage, "output_tokens": written})
        return await _run(request, delivery.writer.finish, reply)

    async def count(self, upstream: Upstream, delivery: Delivery, record: Record) -> Json:
        """Count a request's tokens at its server, or else estimate them.

        With middleware the server is never asked, since it would get text that the middleware might redact.
        """
        incoming, record.api = delivery.writer.incoming, "count_tokens"
        request = incoming.request = replace(incoming.request, live=False)
        counted = None if upstream.hooked else await servers_count(upstream.model, request)
        return {"input_tokens": counted or await _run(request, estimate, request.messages, request.tools)}

    def _admit(self, http: HttpRequest) -> None:
        check_hosts(http.headers, self._hosts)
        check_key(http.headers, self._key)

    async def _read(self, api: Api, http: HttpRequest) -> tuple[Upstream, Incoming]:
        self._admit(http)
        body = await read_body(http)
        is_large = len(body) >= _LARGE_BYTES
        incoming = await in_own_thread(partial(_parsed, api, body)) if is_large else _parsed(api, body)
        upstream, options = self._upstreams.chosen_by(incoming.request.model), incoming.request.options
        if not self._upstreams.any_model:
            for name in _CHOOSE_MODELS:
                options.pop(name, None)
            options.update({"model": upstream.model.name} if upstream.model.name else {})
        if api == "messages" and (betas := http.headers.getlist("anthropic-beta")):
            incoming.add_own_option("extra_headers", {"anthropic-beta": ",".join(betas)})
        incoming.request = replace(incoming.request, handling=incoming.relayed.handling(is_large=is_large))
        return upstream, incoming

    async def _ask(self, delivery: Delivery, record: Record, model: Model, request: Request) -> Message:
        def report(repair: Repair) -> None:
            record.add_repair(repair)
            if "left_out" in record.notes:
                delivery.headers[_LEFT_OUT_HEADER] = quote(
                    record.notes["left_out"][:500], " ", errors="replace"
                )

        request = replace(request, tracking=Tracking(record.id, on_response=self._on_response))
        turn, writer = Turn(model, request, report=report), delivery.writer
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


def _described(name: str) -> Json:
    fields = {"object": "model", "type": "model", "created": 0, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, "display_name": name, "owned_by": "toolwire", **fields}


def _parsed(api: Api, body: bytearray) -> Incoming:
    try:
        return _SIDES[api][0](in_shape(parse_body(body), dict[str, Any]))
    except MISSHAPEN as error:
        raise UsageError(f"The body is not in the shape of a {api} request ({error!r}).") from None


async def _run(request: Request, work: Callable[..., _Result], *args: Any) -> _Result:
    """Work that grows with the request is done in a thread if the request is large."""
    if request.handling.is_large:
        return cast("_Result", await in_own_thread(partial(work, *args)))
    return work(*args)


def _require_usable(reply: Message, writer: ReplyWriter) -> None:
    if not writer.speaks_like(reply):  # A server's own items, or a picture, do not reach this client.
        reply = replace(unsigned(reply), provider_fields=picked(reply.provider_fields, ["refusal"]))
    reply = replace(reply, metadata={"finish_reason": "stop", **reply.metadata})  # A hook's reply has none.
    if (flaw := judge(reply, writer.incoming.request)) and flaw.cause in ("empty", "invalid_calls"):
        raise gave_up(flaw, [])


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    problem = as_error_response(error)
    return JSONResponse(problem.document("chat"), problem.status)
