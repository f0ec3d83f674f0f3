"""Race mgrt against the installed peers, after checking that the answers agree."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from bench.threads import limit_threads, usable_cpus


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="benchmarks, or the groups models, others, eager, small and large (default: all)",
    )
    parser.add_argument("--threads", type=int, default=1, help="for every contestant (default: 1)")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter batches")
    parser.add_argument(
        "--peers",
        type=lambda text: [] if text == "none" else text.split(","),
        metavar="A,B",
        help="the peers to race, or none (default: all that are installed)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    options = parser.parse_args()
    if not 1 <= options.threads <= len(usable_cpus()):
        parser.error(f"--threads must be from 1 to {len(usable_cpus())}")
    return options


def main() -> int:
    options = parse_options()
    limit_threads(options.threads)

    from bench.harness import run

    return run(options)


sys.exit(main())
