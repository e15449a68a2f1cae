"""The one budget for sending a failed request again."""

import random

from toolwire.client.faults import Fault

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 8.0
_LONGEST_STATED_SECONDS = 120.0


class RetryBudget:
    def __init__(self, retries: int) -> None:
        self._left = retries
        self._wait = _FIRST_WAIT_SECONDS

    def wait_after(self, fault: Fault) -> float | None:
        """The seconds to wait before the next attempt, or None if there is to be none."""
        if not (self._left and fault.is_retryable) or (fault.retry_after or 0) > _LONGEST_STATED_SECONDS:
            return None
        self._left -= 1
        wait, self._wait = self._wait, min(2 * self._wait, _LONGEST_WAIT_SECONDS)
        return wait * random.uniform(0.75, 1) if fault.retry_after is None else fault.retry_after
