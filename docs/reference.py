"""Writes reference.md from the docstrings of the public names: python docs/reference.py."""

import inspect
import re
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("reference.md")
PACKAGES = (
    "toolwire",
    "toolwire.formats",
    "toolwire.gateway",
    "toolwire.hooks",
    "toolwire.middleware",
    "toolwire.testing",
)
HEAD = "# Reference\n\nEvery public name, generated from its docstring by `docs/reference.py`.\n"
# Their settings and fields are described in their docstrings, or on the page about models.
WITHOUT_SIGNATURE = ("ChatToolwire", "Provider", "Format", "Reply", "ScriptedModel")
WITH_MANY_FIELDS = ("Provider", "Format", "Reply")
INHERITED = ("model_post_init",)  # Pydantic wraps it in each subclass.


def signature(thing):
    """The parameters and their simple defaults, with no annotations."""
    shown = []
    for parameter in inspect.signature(thing).parameters.values():
        is_simple = parameter.default is parameter.empty or isinstance(
            parameter.default, (str, int, float, type(None))
        )
        default = parameter.default if is_simple else ...
        shown += [parameter.replace(annotation=parameter.empty, default=default)] * (parameter.name != "self")
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def as_markdown(docstring):
    """Sections such as `Args:` become lists, and examples are left to the other pages."""
    text = re.sub(r"\n\nExample:\n.*", "", inspect.cleandoc(docstring), flags=re.DOTALL)
    text = re.sub(r"^    (\*?\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"\n {4,}", "\n  ", text).replace("Args:\n", "")
    return re.sub(r"^(Attributes|Raises|Returns):$", r"\1:\n", text, flags=re.MULTILINE)


def entry(level, name, thing):
    is_plain = inspect.isclass(thing) and issubclass(thing, (BaseException, dict))
    called = "" if is_plain or name in WITHOUT_SIGNATURE else f"`{name}{signature(thing)}`\n\n"
    text = as_markdown(thing.__doc__)
    if name in WITH_MANY_FIELDS:
        text = f"{text.partition('Attributes:')[0]}`help({name})` lists its fields."
    return f"### {name}\n\n{called}{text}\n" if level == 3 else f"{called.strip()}: {text}\n"


def entries(package, seen):
    module = import_module(package)
    for name in module.__all__:
        if (thing := getattr(module, name)) in seen:
            continue
        seen.add(thing)
        yield entry(3, name, thing)
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            function = getattr(value, "__func__", value)
            if (
                inspect.isfunction(function)
                and function.__doc__
                and member[0] != "_"
                and member not in INHERITED
            ):
                yield entry(4, f"{name}.{member}", getattr(thing, member))


def page():
    seen = set()
    return "\n".join(
        [HEAD, *(part for package in PACKAGES for part in (f"## {package}\n", *entries(package, seen)))]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
