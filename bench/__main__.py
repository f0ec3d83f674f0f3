"""Race mgrt against the installed peers, after checking that the answers agree."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from bench.options import add_threads, limit_threads


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="benchmarks, or the groups models, others, eager, small and large (default: all)",
    )
    add_threads(parser)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter batches")
    parser.add_argument(
        "--peers",
        type=lambda text: [] if text == "none" else text.split(","),
        metavar="A,B",
        help="the peers to race, or none (default: all that are installed)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    limit_threads(options.threads)

    from bench.harness import run

    return run(options)


sys.exit(main())
