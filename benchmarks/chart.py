"""The README's chart, drawn from the tables of docs/benchmarks.md."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import figure
from benchmarks.page import PAGE, read_table

# A panel's title, its benchmark, and its case there.
PANELS = [
    ("invoke: a call in 5,000 deltas", "chat", "invoke, a call in 5,000 deltas"),
    ("stream: 5,000 deltas of text", "chat", "streamed text, 5,000 deltas"),
    ("A request with 400 messages", "chat", "a request with 400 messages"),
    ("A 200 KB call written as text", "formats", "hermes, 200 KB"),
    ("Ten middleware", "hooks", "ten middleware, 20 rounds"),
    ("Ten middleware, SQLite", "hooks", "ten middleware, 20 rounds, SQLite"),
]
OWN, PEER, FLOOR = "#1b6ec2", "#8c96a0", "#d5dade"


def draw():
    chart = Figure(figsize=(11, 5.6), layout="constrained")
    for axes, (title, benchmark, case) in zip(chart.subplots(3, 2).flat, PANELS, strict=True):
        row = next(row for row in read_table(benchmark) if row.case == case)
        bars = {"toolwire": row.toolwire} | {
            name: cost for name, cost in row.peers.items() if "toolwire" not in name
        }
        colours = [OWN if name == "toolwire" else FLOOR if name.startswith("bare") else PEER for name in bars]
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, [figure(cost) for cost in bars.values()], padding=3)
        axes.set_title(f"{title} ({row.unit})", loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.15 * max(bars.values())))
        axes.tick_params(length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    chart.supxlabel("Shorter is better. Pale bars are floors that do none of the work.", fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "toolwire"}):
        chart.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
    return chart
