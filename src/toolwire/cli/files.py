"""Text from a file or from standard input."""

import io
import sys
from pathlib import Path

from toolwire.core.errors import UsageError


def read_text(file: Path | None) -> str:
    name = "Standard input" if file is None or str(file) == "-" else str(file)
    try:
        data = sys.stdin.buffer.read() if file is None or str(file) == "-" else file.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text
