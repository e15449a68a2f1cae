"""What a new process pays before its first reply is parsed."""

import subprocess
import sys

from benchmarks.measure import Row, show


def milliseconds(code):
    timed = f"import time; start = time.process_time(); {code}; print(time.process_time() - start)"
    return 1000 * min(float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(5))


def run():
    own = milliseconds("import toolwire; toolwire.parse_stream(['Hello'], format='hermes')")
    peer = milliseconds("import langchain_openai")
    return [Row("import toolwire and parse_stream", "ms CPU", own, {"import langchain_openai": peer})]


if __name__ == "__main__":
    show(run())
