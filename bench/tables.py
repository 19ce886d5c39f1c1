"""Markdown tables of the figures, which come by workload, tool and size."""

from statistics import geometric_mean, median

from measuring import SIZES, best_peer
from tools import TOOLS

PAIR = ("jitgrad", "jax")
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "MB": 2**20}


def shown(cell):
    if cell is None or isinstance(cell, str):
        return cell or "–"
    return f"{cell:.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}"


def figure(tools, tool, size, key, unit):
    """A number, the name of a fault, or None where there is nothing to measure."""
    figures = tools[tool][size] if tool in tools else {}
    return figures[key] / UNITS[unit] if key in figures else figures.get("fault")


def is_number(cell):
    return isinstance(cell, float)


def quotient(above, below):
    return above / below if is_number(above) and is_number(below) and below else None


def table(title, columns, rows, average=geometric_mean, averaged=None):
    """The last row has the average of each column named in `averaged`, or of every column."""
    summary = [average.__name__.replace("_", " ")]
    for k, column in enumerate(columns):
        numbers = [row[k] for row in rows.values() if is_number(row[k])]
        summary.append(shown(average(numbers)) if numbers and column in (averaged or columns) else "")
    body = [[name, *map(shown, row)] for name, row in rows.items()]
    lines = [["workload", *columns], ["---", *["--:"] * len(columns)], *body, summary]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def steady_table(results, size, unit):
    names = [tool for tool in TOOLS if any(tool in tools for tools in results.values())]
    rows = {
        name: [*(figure(tools, tool, size, "steady", unit) for tool in names), *best_peer(tools, size)]
        for name, tools in results.items()
    }
    ratio = "best peer / jitgrad"
    return table(f"One gradient, {size} size ({unit})", [*names, "best peer", ratio], rows, averaged=[ratio])


def start_table(results, title, key, average):
    times = {name: [figure(tools, tool, "small", key, "s") for tool in PAIR] for name, tools in results.items()}
    rows = {name: [ours, theirs, quotient(theirs, ours)] for name, (ours, theirs) in times.items()}
    return table(title, [*PAIR, "jax / jitgrad"], rows, average)


def memory_table(results):
    rows = {}
    for name, tools in results.items():
        growth, total = ([figure(tools, t, "large", k, "MB") for t in PAIR] for k in ("memory_growth", "memory_total"))
        rows[name] = [*growth, *total, quotient(total[1], total[0])]
    totals = [f"total: {what}" for what in (*PAIR, "jax / jitgrad")]
    # Growth can be nil, which has no ratio and no geometric mean.
    return table("Peak memory, large size (MB)", [*(f"growth: {t}" for t in PAIR), *totals], rows, averaged=totals)


def forward_table(results):
    rows = {}
    for name, tools in results.items():
        for size in SIZES if all("njit" in figures for figures in tools["jitgrad"].values()) else ():
            forward, both = (figure(tools, "jitgrad", size, key, "µs") for key in ("njit", "value_and_grad"))
            rows.setdefault(name, []).extend([forward, both, both / forward])
    columns = [f"{size}: {what}" for size in SIZES for what in ("njit", "value_and_grad", "ratio")]
    title = "Loops: value and gradient over the serial Numba forward run (µs)"
    return table(title, columns, rows, averaged=columns[2::3]) if rows else ""


def fault_list(results):
    return "\n".join(
        f"- {name} ({size}), {tool} {figures['fault']}: {figures['reason']}"
        for name, tools in results.items()
        for tool, sizes in tools.items()
        for size, figures in sizes.items()
        if "fault" in figures
    )


def report(results):
    parts = [
        steady_table(results, "small", "µs"),
        steady_table(results, "large", "ms"),
        start_table(results, "Cold start: the first call, with an empty cache (s)", "first_call", median),
        start_table(results, "Warm start: a new process up to its first gradient (s)", "warm_start", geometric_mean),
        memory_table(results),
        forward_table(results),
        fault_list(results),
    ]
    return "\n\n".join(filter(None, parts))
