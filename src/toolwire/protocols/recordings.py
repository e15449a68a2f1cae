"""The file of an endpoint's raw replies: JSON lines, one exchange each. Old files must keep opening."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from toolwire.errors import UsageError
from toolwire.protocols.saved import read_chunks

MARK = "toolwire_recording"
VERSION = 1


@dataclass(frozen=True)
class Recorded:
    """One request and its raw reply.

    Attributes:
        url: Without credentials or query.
        request: The JSON body that was sent. Headers are never kept.
        body: The reply as it came; bytes that are not UTF-8 stand as lone surrogates.
        broken: The connection broke at the end of `body`.
    """

    url: str
    request: dict[str, Any]
    status: int
    content_type: str
    body: str
    broken: bool = False

    def to_line(self) -> bytes:
        line = json.dumps({MARK: VERSION, **asdict(self)}, ensure_ascii=False)
        return line.encode(errors="backslashreplace") + b"\n"


def is_recording(text: str) -> bool:
    return text.lstrip()[:1] == "{" and f'"{MARK}"' in text.lstrip()[:40]


def read_recording(text: str) -> list[Recorded]:
    exchanges = []
    for fields in read_chunks(text):
        version = fields.pop(MARK, None) if isinstance(fields, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UsageError(f"This recording has format {version}; upgrade toolwire to read it.")
        try:
            exchanges.append(Recorded(**fields))
        except TypeError:
            raise UsageError(f"Entry {len(exchanges) + 1} is not that of a toolwire recording.") from None
    if not exchanges:
        raise UsageError("The recording is empty.")
    return exchanges
