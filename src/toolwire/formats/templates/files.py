"""Finding the chat template in a .jinja file, a tokenizer's configuration or a model's folder."""

import json
from os import PathLike, fspath
from pathlib import Path

from toolwire.core.errors import UsageError

# Where transformers saves a template, the one for tools first.
_IN_A_FOLDER = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "tokenizer_config.json",
    "chat_template.json",
)
# A tokenizer's configuration lists its added tokens too, which can run to a few megabytes.
_MOST_BYTES = 32_000_000


def is_on_disk(location: str) -> bool:
    try:
        return Path(location).expanduser().exists()
    except (OSError, RuntimeError):  # A name that is too long for a path, or an unknown user's "~".
        return False


def read_template(location: str | PathLike[str]) -> str:
    path = Path(location).expanduser() if is_on_disk(fspath(location)) else Path(location)
    files = [path / name for name in _IN_A_FOLDER if (path / name).is_file()] if path.is_dir() else [path]
    for file in files:
        text = _read(file)
        if template := (_from_configuration(file, text) if file.suffix.lower() == ".json" else text):
            return template
    raise UsageError(f"There is no chat template in {path}.")


def _read(file: Path) -> str:
    try:
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            raise UsageError(
                f"{file} is {'too large for a chat template' if file.is_file() else 'not a file'}."
            )
        content = file.read_bytes()
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read a chat template from {file}: {error}") from error


def _from_configuration(file: Path, text: str) -> str:
    try:
        configuration = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from error
    template = configuration.get("chat_template") if isinstance(configuration, dict) else None
    if isinstance(template, list):
        template = {
            str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)
        }
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default")
    if not template and (beside := file.with_name("chat_template.jinja")).is_file():
        return _read(beside)
    return template if isinstance(template, str) else ""
