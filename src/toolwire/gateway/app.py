"""The gateway's routes, and the way of one request through it."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from toolwire.client.endpoint import Endpoint
from toolwire.client.model import Model
from toolwire.client.turn import Turn
from toolwire.conversation import Api, Json, Message, Request
from toolwire.errors import UsageError
from toolwire.gateway.access import LOOPBACK, check_hosts, check_key, read_body
from toolwire.gateway.chat import ChatWriter, read_chat
from toolwire.gateway.delivery import Delivery, send_json
from toolwire.gateway.incoming import Incoming, checked, picked
from toolwire.gateway.messages import MessagesWriter, read_messages
from toolwire.gateway.middleware import HookedModel
from toolwire.gateway.problems import Problem, as_problem
from toolwire.gateway.record import Record, Recorder, logger
from toolwire.gateway.responses_reply import ResponsesWriter
from toolwire.gateway.responses_request import read_responses
from toolwire.gateway.writer import UNNAMED, Writer
from toolwire.history.repair import unsigned
from toolwire.hooks.plan import Middleware
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.faults import model_errors
from toolwire.langchain.settings import core_of
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.events import MISSHAPEN
from toolwire.rules.asking import gave_up, judge

_CLIENT_LEFT = 499
_SIDES: dict[Api, tuple[Callable[[Json], Incoming], Callable[[Incoming], Writer]]] = {
    "chat": (read_chat, ChatWriter),
    "responses": (read_responses, ResponsesWriter),
    "messages": (read_messages, MessagesWriter),
}


def create_app(
    model: ChatToolwire,
    *,
    middleware: Sequence[Middleware] = (),
    any_model: bool = False,
    key: str | None = None,
    hosts: Collection[str] | None = LOOPBACK,
) -> Starlette:
    """An ASGI app that serves `model` in chat completions, Responses and Messages.

    Args:
        model: Its `reask` is how often it is asked again after an unusable reply.
        middleware: Its model hooks run on each request.
        any_model: Pass each request's model name on to the server, in place of `model`'s own.
        key: What callers have to send as their API key.
        hosts: The names that `Host` and `Origin` may have. None allows any.

    Raises:
        UsageError: A middleware needs tools, stored state or a pause.
    """
    if not isinstance(model, ChatToolwire):
        raise UsageError(f"The gateway serves a ChatToolwire, not {type(model).__name__}.")
    if key is not None and not key.strip():
        raise UsageError("The gateway's key is empty.")
    gateway = _Gateway(model, middleware, any_model, key and key.strip(), hosts)
    completions = [
        Route(f"/v1{PROTOCOLS[api].path}", _Route(gateway, api), methods=["POST"]) for api in _SIDES
    ]
    others = [
        Route("/v1/models", gateway.models),
        Route("/metrics", gateway.metrics),
        Route("/health", gateway.health),
    ]
    return Starlette(routes=[*completions, *others], exception_handlers={Problem: _refuse})


class _Gateway:
    def __init__(
        self,
        model: ChatToolwire,
        middleware: Sequence[Middleware],
        any_model: bool,
        key: str | None,
        hosts: Collection[str] | None,
    ) -> None:
        # A server's status and retry delay go to the client, which has retries of its own.
        self._model = model if model.max_retries is not None else model.model_copy(update={"max_retries": 0})
        self._hooked = HookedModel(self._model, middleware) if middleware else None
        self._any_model = any_model
        self._key = key
        self._hosts = hosts
        self._recorder = Recorder()

    async def health(self, http: HttpRequest) -> Response:
        check_hosts(http.headers, self._hosts)
        return JSONResponse({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        self._admit(http)
        return Response(self._recorder.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, http: HttpRequest) -> Response:
        """In a shape that OpenAI's and Anthropic's SDKs and Codex all read."""
        self._admit(http)
        names, source = [self._model.model or UNNAMED], core_of(self._model).source
        if self._any_model and isinstance(source, Endpoint):
            listed = await asyncio.to_thread(source.listed_models, asyncio.get_running_loop())
            if not (isinstance(listed, dict) and "data" in listed):
                raise Problem(502, "The server behind the gateway did not list its models.", "server")
            names = [
                entry["id"] for entry in listed["data"] or () if isinstance(entry, dict) and "id" in entry
            ]
        fields = {"object": "model", "type": "model", "created": 0, "created_at": "1970-01-01T00:00:00Z"}
        data = [{"id": name, "display_name": name, "owned_by": "toolwire", **fields} for name in names]
        return JSONResponse({"object": "list", "data": data, "has_more": False, "models": []})

    async def complete(self, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        record, delivery = Record(api), None
        try:
            incoming = await self._read(api, HttpRequest(scope, receive))
            record.model = incoming.request.model
            delivery = Delivery(_SIDES[api][1](incoming), receive, send)
            if (document := await delivery.run(self._answer(incoming.request, delivery, record))) is None:
                raise ClientDisconnect
            await delivery.succeed(document)
        except ClientDisconnect:
            record.status = _CLIENT_LEFT
        except Exception as error:
            problem = as_problem(error)
            record.status = problem.status
            record.faults[f"failed_{problem.kind}"] += 1
            if problem.kind == "internal":
                logger.exception("A request failed inside the gateway.")
            await (
                delivery.fail(problem) if delivery else send_json(send, problem.status, problem.document(api))
            )
        finally:
            self._recorder.keep(record)

    def _admit(self, http: HttpRequest) -> None:
        check_hosts(http.headers, self._hosts)
        check_key(http.headers, self._key)

    async def _read(self, api: Api, http: HttpRequest) -> Incoming:
        self._admit(http)
        body = checked(await read_body(http), dict[str, Any])
        try:
            incoming = _SIDES[api][0](body)
        except MISSHAPEN as error:
            raise UsageError(f"The body is not in the shape of a {api} request ({error!r}).") from None
        if not self._any_model:
            incoming.request.options.pop("model", None)
            incoming.request.options.update({"model": self._model.model} if self._model.model else {})
        elif not incoming.request.model:
            raise UsageError("`model` is missing.")
        if api == "messages" and (betas := http.headers.get("anthropic-beta")):
            incoming.add_own_option("extra_headers", {"anthropic-beta": betas})
        return incoming

    async def _answer(self, request: Request, delivery: Delivery, record: Record) -> Json:
        is_live = request.live and not (self._hooked and self._hooked.holds_back)
        ask = partial(self._ask, delivery, record)
        request = replace(request, live=is_live)
        if not self._hooked:
            return delivery.writer.finish(await ask(core_of(self._model), request))
        reply = await self._hooked.reply_to(request, ask)
        _require_usable(reply, delivery.writer)  # A hook may have changed or replaced the model's reply.
        return delivery.writer.finish(reply)

    async def _ask(self, delivery: Delivery, record: Record, model: Model, request: Request) -> Message:
        turn, writer = Turn(model, request, report=record.add_repair), delivery.writer
        try:
            with model_errors():
                async with aclosing(turn.aevents()) as batches:
                    async for events in batches:
                        if events and request.live:
                            writer.add(events)
                            await delivery.flush()
        finally:
            record.faults.update(f"asked_again_{cause}" for cause in turn.causes)
        reply = turn.reply
        _require_usable(reply, writer)
        record.add_reply(reply)
        return reply


@dataclass
class _Route:
    """As an object, Starlette gives it the raw connection."""

    gateway: _Gateway
    api: Api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.gateway.complete(self.api, scope, receive, send)


def _require_usable(reply: Message, writer: Writer) -> None:
    if not writer.speaks_like(reply):  # A server's own items, or a picture, do not reach this client.
        reply = replace(unsigned(reply), provider_fields=picked(reply.provider_fields, ["refusal"]))
    reply = replace(reply, metadata={"finish_reason": "stop", **reply.metadata})  # A hook's reply has none.
    if (flaw := judge(reply, writer.incoming.request)) and flaw.cause in ("empty", "invalid_calls"):
        raise gave_up(flaw, [])


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    problem = as_problem(error)
    return JSONResponse(problem.document("chat"), problem.status)
