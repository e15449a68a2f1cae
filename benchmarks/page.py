"""The tables of docs/benchmarks.md. Each stands between two comments that name its benchmark."""

import re
from pathlib import Path

from benchmarks.measure import Row, figure

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_HEAD = "| Case | Unit | toolwire | Beside it (and its ratio to toolwire) |\n|---|---|--:|---|\n"


def _place(name):
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def write_table(name, rows):
    lines = []
    for row in rows:
        peers = (
            f"{peer}: {figure(value)} ({figure(value / row.toolwire)}×)" for peer, value in row.peers.items()
        )
        lines.append(f"| {row.case} | {row.unit} | {figure(row.toolwire)} | {'<br>'.join(peers)} |\n")
    write_between(name, _HEAD + "".join(lines))


def write_between(name, text):
    PAGE.write_text(_place(name).sub(lambda _: text, PAGE.read_text("utf-8"), count=1), "utf-8")


def read_table(name):
    def number(text):
        return float(text.replace(",", ""))

    for line in _place(name).search(PAGE.read_text("utf-8"))[0].splitlines()[2:]:
        case, unit, own, peers = (cell.strip() for cell in line.split("|")[1:-1])
        beside = re.findall(r"(?:^|<br>)(.*?): (\S+) \(", peers)
        yield Row(case, unit, number(own), {peer: number(value) for peer, value in beside})
