"""A chart of the best peer's time over jitgrad's, for each workload and size."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from measuring import SIZES, best_peer

# The background is the page's, so every colour is a mid-tone that shows on both white and black.
INK, WIN, LOSS = "#757d87", "#2f81d6", "#d9600f"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jitgrad",  # The same figures give the same file.
    "font.sans-serif": ["DejaVu Sans", "Arial"],  # The list is repeated for every label.
    "font.size": 10,
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


def draw_panel(axes, size, ratios):
    for row, ratio in enumerate(ratios):
        if ratio is None:
            axes.annotate("no result", (1, row), (3, 0), textcoords="offset points", va="center", color=LOSS)
            continue
        colour, offset, side = (WIN, 3, "left") if ratio >= 1 else (LOSS, -3, "right")
        axes.barh(row, ratio - 1, 0.7, left=1, color=colour)
        label = f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1 else 2}f}×"
        axes.annotate(label, (ratio, row), (offset, 0), textcoords="offset points", ha=side, va="center", color=colour)
    known = list(filter(None, ratios))
    axes.set_title(f"{size}: geometric mean {geometric_mean(known):.2f}×" if known else size)
    axes.axvline(1, color=INK, linewidth=1.2)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)


def write_chart(results, path):
    names = sorted(results, key=lambda name: best_peer(results[name], "large")[1] or 0)
    ratios = {size: [best_peer(results[name], size)[1] for name in names] for size in SIZES}
    extent = [1, *(ratio for column in ratios.values() for ratio in column if ratio)]
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 1.1 + 0.23 * len(names)), layout="constrained")
        panels = figure.subplots(1, len(SIZES), sharex=True, sharey=True)
        for axes, size in zip(panels, SIZES, strict=True):
            draw_panel(axes, size, ratios[size])
        panels[0].set_yticks(range(len(names)), names)
        panels[0].set(xlim=(min(extent) / 3, max(extent) * 3), ylim=(-0.7, len(names) - 0.3))
        figure.supxlabel("Best peer's time / jitgrad's time for one gradient. Left of 1, jitgrad is slower.", size=10)
        figure.savefig(path, transparent=True, metadata={"Date": None})
