"""A client's connection on uvicorn, which by itself waits for ever for a client that has stopped reading."""

import asyncio

from uvicorn.protocols.http.auto import AutoHTTPProtocol


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Is aborted when its client has read nothing for `write_timeout` seconds."""

    write_timeout = 600.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that any unsent byte leads to `pause_writing`.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self.write_timeout, self._check, unsent)

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
