"""The ways in which models write calls and thinking as text: reading them, and prompting for them."""

from toolwire.formats.description import Format
from toolwire.formats.registry import format_for, format_from_template, format_names, register_format

__all__ = ["Format", "format_for", "format_from_template", "format_names", "register_format"]
