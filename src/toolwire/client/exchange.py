"""One request's body, and the checks that the server has read all of it."""

from toolwire.client.context import ContextSize
from toolwire.client.faults import Fault
from toolwire.client.fitting import request_body
from toolwire.client.truncation import check_read_whole
from toolwire.conversation import Request, to_json
from toolwire.deltas import Delta, Ending
from toolwire.providers import Provider

# A token has a byte at least, and this is Ollama's smallest default.
_SURELY_FITTING_BYTES = 4096


class Exchange:
    """Made for each attempt.

    Attributes:
        size: Sizes the context, where the protocol lets a request do so.
        sent: The body.
        truncates: The server may drop what does not fit, and only its usage shows that.
    """

    def __init__(self, request: Request, provider: Provider, size: ContextSize | None) -> None:
        self.request, self.api, self.size, self.truncates = request, provider.api, size, provider.truncates
        self._unsized = request_body(request, provider)
        self.sent = self._unsized
        if size:  # Before 0.12.6, Ollama truncates whatever it is told.
            self.sent, self.truncates = size.sized(self._unsized)

    @property
    def surely_fits(self) -> bool:
        return len(to_json(self.sent).encode(errors="replace")) <= _SURELY_FITTING_BYTES

    def checked(self, last: list[Delta]) -> list[Delta]:
        """A reply's last deltas. Raises if the context has cut the prompt or the reply."""
        ending = last[-1]
        assert isinstance(ending, Ending)
        if self.truncates:
            check_read_whole(self.request, ending)
        if self.size:
            self.size.check_reply(self._unsized, self.sent, ending)
        return last

    def after(self, fault: Fault) -> Fault:
        """The server's fault, marked as cured if a larger context will be asked for."""
        if self.size and fault.kind == "overflow":
            return self.size.after_overflow(self._unsized, self.sent, fault)
        return fault
