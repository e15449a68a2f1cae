"""`toolwire serve`: the gateway on uvicorn."""

import gc
import ipaddress
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from toolwire.cli.options import ModelChoice
from toolwire.core.errors import UsageError

if TYPE_CHECKING:
    from starlette.applications import Starlette

_KEY_VARIABLE = "TOOLWIRE_SERVE_KEY"
# Workers are new processes, and build their app from this.
_CHOICE_VARIABLE = "TOOLWIRE_SERVE_CHOICE"
_PACKAGES = ("starlette", "uvicorn", "prometheus_client", "aiohttp")


@dataclass
class ServeChoice:
    model: ModelChoice
    middleware: list[str]
    host: str
    models: str | None = None
    reask: int | None = None
    timeout: float | None = None
    record: str | None = None


def only(values: list[str] | None, flag: str) -> str | None:
    """The one value of an option that may be given at most once."""
    if values and len(values) > 1:
        raise UsageError(f"{flag} is given {len(values)} times. To serve several models, use --models FILE.")
    return values[0] if values else None


def run_serve(choice: ServeChoice, port: int, workers: int) -> None:
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise UsageError(
            f"toolwire serve needs the extra 'serve' ({missing[0]} is missing): "
            'run `uv run --extra serve ...` or `pip install ".[serve]"` in the checkout.'
        )
    if not (_is_loopback(choice.host) or os.environ.get(_KEY_VARIABLE, "").strip()):
        raise UsageError(
            f"Others can reach {choice.host}, so set {_KEY_VARIABLE} to a key that callers must send."
        )
    import uvicorn

    from toolwire.gateway.delivery import Connection

    app = _build(choice)  # Mistakes show here, and not in each worker.
    if workers == 1:
        uvicorn.run(app, host=choice.host, port=port, http=Connection, access_log=False)
        return
    os.environ[_CHOICE_VARIABLE] = json.dumps(asdict(choice))
    with TemporaryDirectory() as counters:
        os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", counters)
        uvicorn.run(
            f"{__name__}:worker_app",
            factory=True,
            host=choice.host,
            port=port,
            workers=workers,
            http=Connection,
            access_log=False,
        )


def worker_app() -> "Starlette":
    fields = json.loads(os.environ[_CHOICE_VARIABLE])
    return _build(ServeChoice(**{**fields, "model": ModelChoice(**fields["model"])}))


def _build(choice: ServeChoice) -> "Starlette":
    from toolwire.cli.loading import load_middleware, load_models
    from toolwire.gateway import create_app
    from toolwire.gateway.access import LOOPBACK
    from toolwire.gateway.delivery import Connection
    from toolwire.gateway.metrics import logger

    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    given = {"reask": choice.reask, "timeout": choice.timeout}
    settings = {name: value for name, value in given.items() if value is not None}
    if choice.models and (settings or choice.model != ModelChoice()):
        raise UsageError("With --models, each model has its own settings. Give them in that file.")
    any_model = bool(choice.model.base_url or choice.model.provider) and not choice.model.model
    lone = replace(choice.model, model="any") if any_model else choice.model
    key = os.environ.get(_KEY_VARIABLE, "").strip() or None
    app = create_app(
        load_models(choice.models) if choice.models else lone.build(**settings),
        middleware=load_middleware(choice.middleware),
        any_model=any_model,
        key=key,
        hosts=None if key else (*LOOPBACK, choice.host),
        record=choice.record,
    )
    Connection.write_timeout = app.state.longest_timeout
    # A full garbage collection stops the event loop, and most of it would be spent on the loaded modules.
    gc.freeze()
    return app


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
