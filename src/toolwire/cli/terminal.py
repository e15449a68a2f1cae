"""Reading and printing text. What a model, a tool or a server wrote is never shown as markup or escapes."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console

from toolwire.core.errors import ToolwireError, UsageError

# Printing.

# Control characters but tab and newline, halves of surrogate pairs, and marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def replace_closed_streams() -> None:
    """Treat a closed standard stream (`<&-`, `>&-`) as the null device."""
    # In this order, each gets its usual descriptor (0, 1 or 2), since `open` takes the lowest free one.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what tools print, and the programs that they start, out of standard output."""
    sys.stdout.flush()
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(real_stdout, 1)
        os.close(real_stdout)


def safe(text: str) -> str:
    """The text with the characters that could steer a terminal written as escapes, such as `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 1000) -> str:
    line = " ".join(text.split())
    return safe(line if len(line) <= width else f"{line[:width]}…")


def as_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json(value: Any) -> None:
    sys.stdout.write(as_json(value, indent=2) + "\n")


def missing_extra(feature: str, extra: str) -> UsageError:
    return UsageError(
        f"{feature} needs the extra '{extra}': "
        f'run `uv run --extra {extra} ...` or `pip install ".[{extra}]"` in the checkout.'
    )


def print_error(error: BaseException) -> None:
    kind = "" if isinstance(error, ToolwireError) else f"{type(error).__name__}: "
    console(stderr=True).print(f"error: {kind}{one_line(str(error))}", style="red")


# Text from a file or from standard input.


def name_of(file: Path | None) -> str:
    return "Standard input" if file is None or str(file) == "-" else str(file)


def read_text(file: Path | None) -> str:
    return decoded(read_bytes(file), name_of(file))


def read_bytes(file: Path | None) -> bytes:
    try:
        return sys.stdin.buffer.read() if file is None or str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {name_of(file)}: {error.strerror}.") from None


def decoded(data: bytes, name: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text
