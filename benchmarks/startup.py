"""What a new process pays before its first reply is parsed."""

import subprocess
import sys

from benchmarks.measure import Row, in_turns, show


def milliseconds(code):
    timed = f"import time; start = time.process_time(); {code}; print(time.process_time() - start)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", timed]))


def run():
    parse = "import toolwire; toolwire.parse_stream(['Hello'], format='hermes')"
    own, peer = in_turns([parse, "import langchain_openai"], 5, milliseconds)
    return [Row("import toolwire and parse_stream", "ms CPU", own, {"import langchain_openai": peer})]


if __name__ == "__main__":
    show(run())
