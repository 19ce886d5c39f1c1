"""Check and measure jitgrad's gradients beside JAX's and PyTorch's, and print Markdown tables.

    python bench/compare.py --chart ratios.svg --json figures.json     every workload and peer
    python bench/compare.py garch mlp --peers jax torch

A workload defines loss(params, *data), inputs(size, seed), jax_loss and perhaps torch_loss. The peers get
their inputs already converted; jitgrad gets NumPy arrays. Plain JAX always runs, as its gradient is the
reference. jax.tuned is JAX with synchronous dispatch and the XLA flag that compiles small loops whole.
A peer that fails or is wrong is shown as such and skipped; if jitgrad is, the exit status is 1.

    cold start   the first call at the small size, with an empty disk cache
    warm start   from launching Python to the first gradient at the small size, with a warm disk cache
    memory       peak RSS over two calls at the large size, and its growth over the level before them (Linux)
"""

import argparse
import json
import sys
from pathlib import Path

from measuring import SIZES, WORKLOADS, Measurement, agrees, measure_workload
from processes import apart
from tables import report
from tools import PEERS, leaves

__all__ = ["SIZES", "WORKLOADS", "Measurement", "agrees", "apart", "leaves"]  # For the other benchmarks.


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--chart", type=Path, metavar="PATH", help="write an SVG chart of the ratios")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the raw figures, in seconds and bytes")
    parser.add_argument("--load", type=Path, metavar="PATH", help="show saved figures instead of measuring")
    options = parser.parse_args()
    if unknown := sorted(set(options.workloads) - set(WORKLOADS)):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    return options


def measure_all(options):
    results = {}
    for count, name in enumerate(options.workloads, start=1):
        print(f"{count}/{len(options.workloads)} {name}", file=sys.stderr)
        results[name] = measure_workload(name, options.peers)
        if options.json:  # After each workload, so that an interrupted run keeps what it has.
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main():
    options = parse_options()
    results = json.loads(options.load.read_text()) if options.load else measure_all(options)
    print(report(results))
    if options.chart:
        from chart import write_chart  # Not above: every child process imports this file.

        write_chart(results, options.chart)
    if faulty := [name for name, tools in results.items() if any("fault" in f for f in tools["jitgrad"].values())]:
        sys.exit(f"no verified gradient from jitgrad: {', '.join(faulty)}")


if __name__ == "__main__":
    main()
