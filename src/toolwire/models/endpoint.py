"""An OpenAI-compatible endpoint as a source. The SDK carries the request; its decoding is skipped."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import httpx
import httpx2
import openai

from toolwire.errors import UsageError
from toolwire.models.address import public, without_secrets
from toolwire.models.body import Body
from toolwire.models.bridge import in_loop, in_thread
from toolwire.models.clients import Clients
from toolwire.models.faults import ConnectionFault, Fault, InvalidRequestFault, TimeoutFault, refusal
from toolwire.models.secrets import hide, secrets_among
from toolwire.models.source import Request, Source
from toolwire.wire.providers import Provider

_PATH = "/chat/completions"
_TOKEN_CAPS = ("max_tokens", "max_completion_tokens")


class Endpoint(Source):
    signals_finish = True

    def __init__(
        self, clients: Clients, provider: Provider, timeout: float | None, max_retries: int, streaming: bool
    ) -> None:
        self.provider = provider
        self._clients = clients
        self._timeout = timeout
        self._max_retries = max_retries
        self._streaming = streaming
        self._address = public(clients.address)
        self._sent_secrets: list[str] = []

    def identity(self) -> dict[str, Any]:
        return {"base_url": without_secrets(self._clients.address), "provider": self.provider.name}

    def redact(self, text: str) -> str:
        return hide(text, [*self._sent_secrets, *self._clients.secrets()])

    def stream(self, request: Request) -> Generator[Any, None, None]:
        if not self._clients.has_sync:
            yield from in_loop(self.astream(request))
            return
        with self._faults(request):
            client = self._clients.sync
            response = client.post(_PATH, cast_to=httpx2.Response, stream=True, **self._arguments(request))
            yield from self._body(response, request).chunks()

    def astream(self, request: Request) -> AsyncGenerator[Any, None]:
        return self._astream(request) if self._clients.has_async else in_thread(self.stream(request))

    async def _astream(self, request: Request) -> AsyncGenerator[Any, None]:
        with self._faults(request):
            client = self._clients.for_running_loop()
            response = await client.post(
                _PATH, cast_to=httpx2.Response, stream=True, **self._arguments(request)
            )
            async with aclosing(self._body(response, request).achunks()) as chunks:
                async for chunk in chunks:
                    yield chunk

    def _body(self, response: httpx2.Response, request: Request) -> Body:
        self._note_secrets(response.request, request)
        return Body(response, request.limits, response.request.extensions.get("timeout", {}).get("read"))

    def _note_secrets(self, sent: httpx2.Request, request: Request) -> None:
        """Servers quote what they refuse, and only the request as it went out has every header."""
        self._sent_secrets = secrets_among(
            [*sent.headers.items(), *request.options.get("extra_body", {}).items()]
        )

    def _arguments(self, request: Request) -> dict[str, Any]:
        body = dict(request.options)
        # A redirect would take a key that is not in Authorization to another host.
        options = {
            "headers": self._clients.request_headers() | dict(body.pop("extra_headers", {})),
            "params": body.pop("extra_query", {}),
            "max_retries": self._max_retries,
            "follow_redirects": False,
        }
        if (timeout := body.pop("timeout", self._timeout)) is not None:
            options["timeout"] = timeout
        extra_body = body.pop("extra_body", {})
        if isinstance(body.get("response_format"), type):
            raise UsageError("response_format takes a dict here. For a class, use with_structured_output.")
        for name in _TOKEN_CAPS:
            if name in body:
                body[self.provider.token_cap_field] = body.pop(name)
        body["messages"] = request.messages
        if body.setdefault("stream", self._streaming) and self.provider.ask_for_usage:
            body.setdefault("stream_options", {"include_usage": True})
        if request.tools:
            body["tools"] = request.tools
            if request.tool_choice:
                body["tool_choice"] = request.tool_choice
        else:
            body.pop("parallel_tool_calls", None)  # Refused without tools.
        return {"body": body | extra_body, "options": options}

    @contextmanager
    def _faults(self, request: Request) -> Iterator[None]:
        # Without their causes: the SDK's errors hold the request's headers and the unredacted body.
        try:
            yield
        except openai.APIStatusError as error:
            self._note_secrets(error.request, request)
            who = f"{self._address} (model {request.options.get('model')!r})"
            moved = error.response.headers.get("location")
            body = f"it redirects to {moved}; give that as base_url" if moved else error.body or "no details"
            raise refusal(who, error.status_code, body, self.redact) from None
        except openai.APITimeoutError:
            raise TimeoutFault(f"{self._address} did not answer in time. {TimeoutFault.advice}") from None
        except openai.APIConnectionError as error:
            cause = self.redact(str(error.__cause__ or error))
            raise ConnectionFault(
                f"Cannot reach {self._address} ({cause}). Start the server, or check base_url."
            ) from None
        except (TimeoutError, httpx2.TimeoutException, httpx.TimeoutException):
            raise _in_stream(
                TimeoutFault(f"The stream from {self._address} stalled. {TimeoutFault.advice}")
            ) from None
        except (httpx2.RequestError, httpx.RequestError, OSError) as error:
            message = (
                f"The connection to {self._address} broke in the middle of a reply ({error}). Try again."
            )
            raise _in_stream(ConnectionFault(self.redact(message))) from None
        except UnicodeEncodeError as error:
            found = error.object[error.start : error.end][:8]
            raise InvalidRequestFault(
                f"The request holds {found!a}, which cannot be sent as {error.encoding}."
            ) from None


def _in_stream(fault: Fault) -> Fault:
    fault.in_stream = True
    return fault
