"""The time to derive a format from a chat template, and its cost per delta beside a built-in format's.

python -m benchmarks.templates
"""

from functools import partial
from itertools import count

from benchmarks.formats import UNIT, call_of, deltas_of, parse, per_delta
from benchmarks.measure import Row, in_turns, show
from toolwire.formats import format_from_template

TURNS = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A built-in format, and a call in the same grammar with markers that no family has.
CALLS = {
    "hermes": "<run>\n{{ c.function | tojson }}\n</run>",
    "qwen-xml": "<run>\n<fn={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<arg={{ k }}>\n{{ v if v is string else v | tojson }}\n</arg>\n{% endfor %}</fn>\n</run>",
}
PROSE = "The ferry leaves at 9 [local time]. If a < b, print `a`, and see <https://example.com>.\n\n"
_fresh = count()


def derive_afresh(template):
    """Formats are cached by their template's text, and compiled markers by the format."""
    return format_from_template(template.replace("run>", f"run_{next(_fresh)}x>"))


def run():
    rows = []
    for name, call in CALLS.items():
        template = TURNS.replace("CALL", call)
        [seconds] = in_turns([partial(derive_afresh, template)], 7)
        derived = format_from_template(template)
        arguments, deltas = call_of(derived, 20_000)
        assert parse(derived, deltas).tool_calls[0].args == arguments
        own, built_in = per_delta((parse, derived, deltas), (parse, name, call_of(name, 20_000)[1]))
        rows.append(Row(f"deriving a format like {name}", "ms", seconds * 1e3, {}))
        rows.append(Row(f"a derived format like {name}, 20 KB", UNIT, own, {name: built_in}))
    leaked, prose = partial(parse, leaked=True), deltas_of(PROSE * 200)
    auto, think, hermes = per_delta(*((leaked, name, prose) for name in ("auto", "think", "hermes")))
    return [*rows, Row("ordinary text, read with auto", UNIT, auto, {"think": think, "hermes": hermes})]


if __name__ == "__main__":
    show(run())
