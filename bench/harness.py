"""Choosing the benchmarks and peers, running the races, and reporting them."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import platform
import sys
from collections.abc import Mapping, Sequence

from rich.console import Console

import mgrt
from bench.models import BENCHMARKS, OTHER_MODELS, ModelBenchmark, UnavailableError
from bench.peers import PEERS, Peer
from mgrt.cli.comparison import OURS, Comparison, compare
from mgrt.cli.outputs import check_writable
from mgrt.cli.peers import onnxruntime_model
from mgrt.cli.programs import PROGRAMS, ArrayProgram
from mgrt.cli.tables import comparison_table, format_time, mean_ratio
from mgrt.cli.timing import QUICK, THOROUGH, Contestant, Schedule

Benchmark = ModelBenchmark | ArrayProgram

# In a program with fewer input elements than this, the cost of a call outweighs the arithmetic.
SMALL = 1024


def group_of(benchmark: Benchmark) -> str:
    """Each group has a table and a geometric mean of its own."""
    if isinstance(benchmark, ModelBenchmark):
        return "others" if benchmark in OTHER_MODELS else "models"
    if benchmark.eager:
        return "eager"
    return "small" if sum(each.size for each in benchmark.inputs()) < SMALL else "large"


def run(options: argparse.Namespace) -> int:
    """Returns the exit code: 1 if any benchmark failed."""
    benchmarks, peers = _choose_benchmarks(options.names), _choose_peers(options.peers)
    if options.json:
        try:
            check_writable(options.json)
        except mgrt.Error as error:
            sys.exit(str(error))
    schedule = QUICK if options.quick else THOROUGH
    groups: dict[str, list[Comparison]] = {}
    failures = {}
    for benchmark in benchmarks:
        try:
            comparison = _compare(benchmark, peers, options.threads, schedule)
        except (mgrt.Error, UnavailableError) as error:
            failures[benchmark.name] = str(error)
            print(f"{benchmark.name} failed: {error}", file=sys.stderr)
        else:
            groups.setdefault(group_of(benchmark), []).append(comparison)
            print(f"{benchmark.name}: {format_time(comparison.seconds[OURS])}", file=sys.stderr)

    console = Console(width=None if sys.stdout.isatty() else 120)
    for group, comparisons in groups.items():
        console.print(comparison_table(group, comparisons))
    print(f"Threads: {options.threads}. A ratio is the fastest peer's time over mgrt's.")
    if options.json:
        report = _report(groups, peers) | {"threads": options.threads, "failures": failures}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 1 if failures else 0


def _choose_benchmarks(names: Sequence[str]) -> list[Benchmark]:
    groups = [(each, group_of(each)) for each in (*BENCHMARKS, *OTHER_MODELS, *PROGRAMS)]
    choices = dict.fromkeys(name for each, group in groups for name in (group, each.name))
    if unknown := [name for name in names if name not in choices]:
        sys.exit(f"no benchmark is called {unknown[0]!r}; choose from {', '.join(choices)}")
    return [each for each, group in groups if not names or {each.name, group} & set(names)]


def _choose_peers(names: Sequence[str] | None) -> dict[str, Peer]:
    installed = [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.package)]
    if unknown := [name for name in names or () if name not in installed]:
        sys.exit(f"{unknown[0]!r} is not an installed peer; choose from {', '.join(installed)}")
    return {name: PEERS[name] for name in (installed if names is None else names)}


def _compare(
    benchmark: Benchmark, peers: Mapping[str, Peer], threads: int, schedule: Schedule
) -> Comparison:
    """The answer is checked against NumPy or ONNX Runtime, even if they are not in the race."""
    if isinstance(benchmark, ModelBenchmark):
        path, inputs = benchmark.source.fetch(), benchmark.inputs()
        reference = onnxruntime_model(path, inputs, threads)
        contestants = {OURS: Contestant(mgrt.load(path), inputs)}
        for name, peer in peers.items():
            if peer.model and name != benchmark.refused_by:
                contestants[name] = peer.model(path, inputs, threads)
    else:
        reference = benchmark.in_numpy()
        contestants = {OURS: benchmark.in_mgrt("cpu")}
        for name, peer in peers.items():
            if peer.program and (peer.eager or not benchmark.eager):
                contestants[name] = peer.program(benchmark, threads)
    return compare(benchmark.name, contestants, reference.answer(), schedule)


def _report(groups: Mapping[str, list[Comparison]], peers: Mapping[str, Peer]) -> dict[str, object]:
    packages = {peer.package for peer in peers.values()}
    return {
        "platform": platform.platform(),
        "versions": {name: importlib.metadata.version(name) for name in sorted(packages)},
        "results": [
            {"group": group, **each._asdict(), "ratio": each.ratio}
            for group, comparisons in groups.items()
            for each in comparisons
        ],
        "geometric_means": {group: mean_ratio(each) for group, each in groups.items()},
    }
