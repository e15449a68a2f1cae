"""What goes wrong in an HTTP request, as faults that name the server and hold no secret."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2

from toolwire.client.body import Body
from toolwire.client.faults import Fault, advised, reported
from toolwire.client.secrets import hide, secrets_among
from toolwire.client.transport import BREAKS, TIMEOUTS, HttpRequest
from toolwire.errors import StreamError
from toolwire.protocols.base import ReportedError


class HttpFaults:
    """For one server. `own` are the user's clients, whose keys are hidden too."""

    def __init__(self, address: str, provider: str, own: Sequence[Any]) -> None:
        self._address, self._provider, self._own = address, provider, own

    def _hidden(self, value: Any, sent: HttpRequest, response: httpx2.Response | None) -> Any:
        """Servers quote what they refuse, and only the request as it went out has every header."""
        headers = response.request.headers if response else sent.headers
        keys = (("key", getattr(client, "api_key", None)) for client in self._own)
        return hide(
            value, secrets_among([*headers.items(), *sent.query.items(), *keys, *(sent.body or {}).items()])
        )

    def _who(self, sent: HttpRequest) -> str:
        return f"{self._address} (model {(sent.body or {}).get('model')!r})"

    def of_status(self, sent: HttpRequest, response: httpx2.Response, body: Body) -> Fault:
        moved = response.headers.get("location")
        error = f"it redirects to {moved}; give that as base_url" if moved else body.error()
        error = self._hidden(error, sent, response)
        return reported(self._who(sent), error, response.status_code, response.headers, self._provider)

    @contextmanager
    def raised(self, sent: HttpRequest, response: httpx2.Response | None) -> Iterator[None]:
        # Raised without their causes, which hold the request's headers and the server's own words.
        try:
            yield
        except ReportedError as error:
            hidden, headers = self._hidden(error.body, sent, response), response.headers if response else None
            raise reported(self._who(sent), hidden, None, headers, self._provider) from None
        except StreamError as error:
            raise StreamError(self._hidden(str(error), sent, response)) from None
        except TIMEOUTS:
            problem = "The stream from {} stalled" if response else "{} did not answer in time"
            raise advised("timeout", problem.format(self._address)) from None
        except BREAKS as error:
            problem = (
                f"The connection to {self._address} broke in the middle of a reply ({error}). Try again."
                if response
                else f"Cannot reach {self._address} ({error}). Start the server, or check base_url."
            )
            raise Fault(self._hidden(problem, sent, response), "connection") from None
        except UnicodeEncodeError as error:
            found = error.object[error.start : error.end][:8]
            problem = f"The request holds {found!a}, which cannot be sent as {error.encoding}."
            raise Fault(problem, "invalid_request") from None
