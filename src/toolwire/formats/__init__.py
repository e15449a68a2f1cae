"""The ways in which models write calls and thinking as text: reading them, and prompting for them."""

from toolwire.formats.calls import ScannedCall
from toolwire.formats.defusing import defuse
from toolwire.formats.description import Format
from toolwire.formats.detection import detect_format
from toolwire.formats.prompts import write_prompt
from toolwire.formats.registry import format_for, format_names, register_format, resolve_format
from toolwire.formats.scanner import TextScanner

__all__ = [
    "Format",
    "ScannedCall",
    "TextScanner",
    "defuse",
    "detect_format",
    "format_for",
    "format_names",
    "register_format",
    "resolve_format",
    "write_prompt",
]
