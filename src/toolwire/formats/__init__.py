"""The ways in which models write calls and thinking as text: reading them, and prompting for them.

Start at `description.py`, which defines a format and the words used here. `catalog.py` lists the formats. To
read a text, `scanner.py` feeds it to `reply.py`, which hands each block of calls to `blocks.py`, which hands
each call's arguments to one of the `grammars`. `prompts.py` goes the other way.
"""

from toolwire.formats.description import Format
from toolwire.formats.registry import format_for, format_from_template, format_names, register_format

__all__ = ["Format", "format_for", "format_from_template", "format_names", "register_format"]
