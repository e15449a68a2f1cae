"""Rendering a chat template, which is foreign code, in Jinja's sandbox and within limits.

The sandbox keeps a template from Python's internals, but not from looping or allocating for ever. So every
value that a template builds, prints or loops over passes through a meter.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import date
from functools import lru_cache, wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from toolwire.core.errors import UsageError

_MOST_TEMPLATE_CHARS = 250_000
# These three limits apply to each rendering.
_MOST_CPU_SECONDS = 1.0
_MOST_OUTPUT_CHARS = 2_000_000
_MOST_CHARS_HANDLED = 200_000_000

# The cost of these filters and methods is the product of their arguments' sizes, so it is checked first.
_MULTIPLIERS = {"replace", "join", "indent", "tojson", "center", "ljust", "rjust", "zfill", "expandtabs"}
_UNNEEDED_FILTERS = ("batch", "slice", "wordwrap", "urlize", "pprint", "striptags", "round", "random")
_UNNEEDED_METHODS = {"translate", "encode", "to_bytes", "fromkeys", "format_map"}
_MEASURED = (nodes.Add, nodes.Concat, nodes.Compare, nodes.List, nodes.Dict, nodes.Tuple)
# "%999999999d" and "{:{}}" ask for padding of any width.
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]{0,20}(?:\d{4}|\*)|%\([^)]*\)[^a-zA-Z%]*\d{4}|:[^{}]{0,9}(?:\d{4}|\{)")


class UnsafeTemplateError(UsageError):
    """The template passed a limit, or reached for something that no chat template needs."""


class RenderingError(UsageError):
    """The template failed on, or refused, one conversation."""


def render(source: str, **variables: Any) -> str:
    """The template's text for the variables, with the settings that transformers renders it with."""
    token = _meter.set(_Meter())
    try:
        template = _compile(source)
        _meter.set(_Meter())
        return _output(template, variables)
    finally:
        _meter.reset(token)


def _output(template: Template, variables: Mapping[str, Any]) -> str:
    pieces, size = [], 0
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > _MOST_OUTPUT_CHARS:
                _refuse(f"prints more than {_MOST_OUTPUT_CHARS:,} characters")
    except UnsafeTemplateError:
        raise
    except RecursionError:
        _refuse("calls itself without end")
    except Exception as error:  # A template's expressions can raise anything.
        raise RenderingError(str(error)[:200]) from error
    return "".join(pieces)


def _refuse(reason: str) -> NoReturn:
    raise UnsafeTemplateError(f"The chat template is refused, because it {reason}.") from None


class _Meter:
    """The time and the characters that one rendering has left."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _MOST_CPU_SECONDS
        self._handled = 0

    def charge(self, size: int) -> None:
        self._handled += size
        if size > _MOST_OUTPUT_CHARS or self._handled > _MOST_CHARS_HANDLED:
            _refuse("builds too much text")
        if time.thread_time() > self._deadline:
            _refuse(f"runs for more than {_MOST_CPU_SECONDS:g} s")


_meter: ContextVar[_Meter] = ContextVar("template_meter")


def _size(value: Any) -> int:
    """Roughly the length of a value as text. A part that occurs twice counts twice, as it would print."""
    size, pending = 0, [value]
    while pending and size <= _MOST_OUTPUT_CHARS:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() ** 2 // 64  # Arithmetic on a huge number is quadratic.
        elif isinstance(item, dict | list | tuple):
            size += 8 * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _metered(value: Any) -> Any:
    """Charge the meter for `value`, and return it. An iterator is charged for each item as it is used.

    Jinja's `loop` variable, known by its `index0`, is an iterator that has to stay unwrapped.
    """
    _meter.get().charge(_size(value))
    return _metered_items(value) if isinstance(value, Iterator) and not hasattr(value, "index0") else value


def _metered_items(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _meter.get().charge(len(item) if isinstance(item, str) else 1)
        yield item


def _check_product(values: Iterable[Any]) -> None:
    """Refuse an operation such as `text * count`, if its two largest operands multiply to too much."""
    sizes = [1, 1]
    for value in values:
        if isinstance(value, int):
            sizes.append(abs(value))
        else:
            sizes.append(_size(value))
    *_, second, first = sorted(sizes)
    if first * second > _MOST_CHARS_HANDLED // 4:
        _refuse("builds too much text")


def _check_format(text: Any) -> None:
    """Refuse a format string that could pad or repeat its arguments to a huge size."""
    if isinstance(text, str) and (_WIDE_FIELD.search(text) or text.count("{") + text.count("%") > 50):
        _refuse("builds too much text")


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if name in _MULTIPLIERS:
            args = tuple(list(arg) if isinstance(arg, Iterator | range) else arg for arg in args)
            _check_product([*args, *kwargs.values()])
        elif name == "format":
            _check_format(str(args[0]))
        return _metered(function(*args, **kwargs))

    return guarded


class _QuietNamespace(Namespace):
    """Printing a namespace would print its attributes, which the meter does not see."""

    def __repr__(self) -> str:
        return "namespace"


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops: ClassVar[frozenset[str]] = frozenset(("*", "**", "%"))  # type: ignore[misc]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_format(left)
        elif operator == "**":
            _meter.get().charge(int(abs(right)) ** 2 * max(_size(left), 1))
        else:
            _check_product([left, right])
        return _metered(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is _metered or function is _metered_items:
            return function(*args)
        name = getattr(function, "__name__", "")
        if name in _UNNEEDED_METHODS:
            raise TemplateError(f"{name} is not available")
        if name in _MULTIPLIERS:
            args = tuple(list(arg) if isinstance(arg, Iterator | range) else arg for arg in args)
            _check_product([getattr(function, "__self__", ""), *args, *kwargs.values()])
        elif name == "format":
            _check_format(getattr(getattr(function, "__wrapped__", function), "__self__", ""))
        _meter.get().charge(1)
        return _metered(super().call(context, function, *args, **kwargs))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if attr.startswith("_"):
            _refuse(f"reaches for Python's internals ({attr[:40]})")
        return super().is_safe_attribute(obj, attr, value)


class _AddMeters(NodeTransformer):
    """Rewrites a parsed template so that its loops, its output and what it builds go through the meter."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _wrapped_in_call("metered_items", node.iter)
            # Each iteration is charged too, since a recursive loop gets further items through loop(...),
            # which bypasses `node.iter`.
            node.body.insert(0, nodes.ExprStmt(_wrapped_in_call("metered", nodes.Const(0))))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_wrapped_in_call("metered", child) for child in node.nodes]
        if isinstance(node, _MEASURED) and getattr(node, "ctx", "load") == "load":
            return _wrapped_in_call("metered", node)
        return node


def _wrapped_in_call(name: str, value: nodes.Node) -> nodes.Expr:
    # A filter on constants would run once, when the template is compiled. A call runs every time.
    return nodes.Call(nodes.EnvironmentAttribute(name), [value], [], None, None, lineno=value.lineno)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    _check_product([value, *(options.get("separators") or ())])
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _make_sandbox() -> _Sandbox:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.extend(metered=_metered, metered_items=_metered_items)
    filters: dict[str, Any] = {
        **sandbox.filters,
        "tojson": _tojson,
        "from_json": json.loads,
        "fromjson": json.loads,
    }
    filters["sum"] = math.fsum  # Jinja's own would join lists too, in quadratic time.
    sandbox.filters = {
        name: _guarded(name, function) for name, function in filters.items() if name not in _UNNEEDED_FILTERS
    }
    del sandbox.globals["lipsum"]
    sandbox.globals.update(
        namespace=_QuietNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: date.today().strftime(pattern[:100]),
        bos_token="",
        eos_token="",
    )
    return sandbox


_SANDBOX = _make_sandbox()


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    if len(source) > _MOST_TEMPLATE_CHARS:
        _refuse(f"is longer than {_MOST_TEMPLATE_CHARS:,} characters")
    try:
        tree = _AddMeters().visit(_SANDBOX.parse(source))
        tree.set_environment(_SANDBOX)
        return _SANDBOX.from_string(tree.set_lineno(1))
    except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise UsageError(f"The chat template is not valid Jinja: {str(error)[:200]}") from error
