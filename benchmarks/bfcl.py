"""The embedded model on a seeded sample of BFCL, with and without the schema constraint.

    python -m benchmarks.bfcl [--model NAME --cases N] [--forced] [--results FILE]

The Berkeley Function Calling Leaderboard's cases, answers and checker (Apache-2.0, by the Gorilla
project) are read from the `bfcl-eval` wheel, which pip downloads. A run takes half an hour on a
small CPU; with --results, one that was stopped goes on where it was.
"""

import argparse
import json
import random
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from platformdirs import user_cache_path

from benchmarks.measure import Row, show
from toolwire import ChatToolwire
from toolwire.local import Local

VERSION = "2026.3.23"
CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple")
SAMPLES = {"ibm-granite/granite-4.0-350m": 30, "HuggingFaceTB/SmolLM2-135M-Instruct": 30}
SEED = 0
MAX_TOKENS = 256
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def fetch_wheel():
    folder = user_cache_path("toolwire") / "bfcl"
    wheel = folder / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not wheel.exists():
        download = ["download", "--quiet", "--no-deps", "--dest", str(folder), f"bfcl-eval=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return wheel


def sample(wheel, count):
    """The first `count` of one shuffle, so that a smaller sample is part of a larger one."""
    cases = []
    with zipfile.ZipFile(wheel) as archive:
        for category in CATEGORIES:
            questions, answers = (
                map(json.loads, archive.read(f"bfcl_eval/data/{folder}BFCL_v4_{category}.json").splitlines())
                for folder in ("", "possible_answer/")
            )
            truth = {answer["id"]: answer["ground_truth"] for answer in answers}
            cases += [{**case, "category": category, "truth": truth[case["id"]]} for case in questions]
    random.Random(SEED).shuffle(cases)
    return cases[:count]


def load_checker(wheel):
    """BFCL's own judge. Its table of models imports every vendor's SDK, and only says how to spell names."""
    sys.path.insert(0, str(wheel))
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def is_right(case, calls):
        verdict = ast_checker(
            case["function"], calls, case["truth"], Language.PYTHON, case["category"], "model"
        )
        return verdict["valid"]

    return is_right


def json_schema(schema):
    """BFCL names its types as Python does."""
    converted = {**schema, "type": JSON_TYPES.get(schema["type"], schema["type"])}
    if "properties" in schema:
        converted["properties"] = {key: json_schema(own) for key, own in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    return converted


def ask(model, case, **binding):
    functions = [{**own, "parameters": json_schema(own["parameters"])} for own in case["function"]]
    tools = [{"type": "function", "function": function} for function in functions]
    message = model.bind_tools(tools, **binding).invoke(case["question"][0])
    return [{call["name"]: call["args"]} for call in message.tool_calls]


def measure(name, count, results=None, forced=False):
    wheel = fetch_wheel()
    is_right = load_checker(wheel)
    held = Local(name, None, constrain=True)
    # One engine for both, so that a case's prompt is read once.
    free = held.with_constraint(False)
    # Only the first reply is judged, so an unusable one is a wrong answer and no error.
    settings = {"model": name, "max_tokens": MAX_TOKENS, "reask": 0}
    held, free = (ChatToolwire(source=source, **settings) for source in (held, free))
    lines = results.read_text().splitlines() if results and results.exists() else []
    done = {
        row["id"]: row for row in map(json.loads, lines) if (row["model"], row["forced"]) == (name, forced)
    }
    binding = {"tool_choice": "required"} if forced else {}
    rows = []
    for case in sample(wheel, count):
        if not (row := done.get(case["id"])):
            calls = {"free": ask(free, case, **binding), "held": ask(held, case, **binding)}
            right = {variant: is_right(case, made) for variant, made in calls.items()}
            row = {"model": name, "forced": forced, "id": case["id"], "right": right, "calls": calls}
            if results:
                with results.open("a") as file:
                    print(json.dumps(row), file=file)
        rows.append(row["right"])
    held, free = (sum(row[variant] for row in rows) for variant in ("held", "free"))
    label = f"BFCL, {name.rpartition('/')[2]}{', made to call' if forced else ''}"
    return Row(label, f"right of {count}", held, {"unconstrained": free})


def run():
    return [measure(name, count) for name, count in SAMPLES.items()]


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("--model", help="a hub name or a folder; Granite and SmolLM2-135M if left out")
    cli.add_argument("--cases", type=int, default=30)
    cli.add_argument("--results", type=Path, help="a file to which each case's outcome is appended")
    cli.add_argument("--forced", action="store_true", help='ask with tool_choice="required"')
    options = cli.parse_args()
    samples = {options.model: options.cases} if options.model else SAMPLES
    show([measure(name, count, options.results, options.forced) for name, count in samples.items()])
