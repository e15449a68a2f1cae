"""The errors that toolwire raises.

    ToolwireError
    ├── UsageError               the calling code has to change
    ├── HistoryError             a message cannot be read
    ├── StreamError              a stream carried an error, was malformed or stopped short
    ├── LimitError               a reply passed one of the `Limits`
    └── InvalidToolCallsError    the model kept sending replies that cannot be used

`ChatToolwire` raises errors that are also members of LangChain's `ModelError` family.
"""


class ToolwireError(Exception):
    """The base of every error that toolwire raises."""


class UsageError(ToolwireError, ValueError):
    """The calling code has to change; the message says how."""


class HistoryError(ToolwireError, ValueError):
    """A message in a history cannot be read."""


class StreamError(ToolwireError):
    """A stream carried an error, was malformed or stopped short."""


class LimitError(ToolwireError):
    """A reply passed one of the `Limits`."""


class InvalidToolCallsError(ToolwireError):
    """The model was asked again, and still sent neither a call that can run nor an answer."""
