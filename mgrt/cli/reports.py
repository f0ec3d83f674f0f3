"""Measurements as tables and as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mgrt.cli.comparison import OURS, Comparison
from mgrt.cli.inputs import UsageError
from mgrt.cli.measuring import Measurement
from mgrt.cli.tables import comparison_table, format_time, new_table

MOST_KERNELS = 20


def show(console: Console, results: Sequence[Measurement], setting: str) -> None:
    times = new_table("inputs", "warm call", "spread", "p99", "first call")
    rates = new_table("inputs", "GFLOP/s", "of peak", "GB/s", "of peak", "arena")
    for each in results:
        seconds = each.median, each.spread, each.p99, each.first_call
        times.add_row(Text(each.name), *map(format_time, seconds))
        rates.add_row(
            Text(each.name),
            *_rate(each.gflops, each.peak_gflops),
            *_rate(each.gigabytes_per_second, each.peak_gigabytes_per_second),
            "" if each.planned_bytes is None else decimal(each.planned_bytes),
        )
    console.print(times, rates)
    if raced := [
        Comparison(each.name, each.race, each.error or 0) for each in results if each.race
    ]:
        console.print(comparison_table("inputs", raced))
    console.print(*(_kernel_table(each) for each in results if each.kernels))
    notes = [f"On {setting}. A warm call is the median; the first call compiles."]
    for each in results:
        notes += [f"{peer} is left out: {why}." for peer, why in each.left_out.items()]
        if each.error is None:
            notes.append("The answer was not checked.")
        if each.peak_gflops:
            peaks = f"{each.peak_gflops:.0f} GFLOP/s and {each.peak_gigabytes_per_second:.0f} GB/s"
            notes.append(f"The measured peaks are {peaks}.")
    console.print(Text("\n".join(dict.fromkeys(notes))))


def _rate(rate: float | None, peak: float | None) -> tuple[str, str]:
    return ("", "") if rate is None or peak is None else (f"{rate:,.1f}", f"{rate / peak:.0%}")


def _kernel_table(result: Measurement) -> Table:
    table, total = new_table("kernel", "time", "share"), sum(result.kernels.values())
    table.title, rows = Text(result.name), list(result.kernels.items())
    if rest := rows[MOST_KERNELS:]:
        rows[MOST_KERNELS:] = [(f"{len(rest)} others", sum(seconds for _, seconds in rest))]
    for name, seconds in rows:
        table.add_row(Text(name), format_time(seconds), f"{seconds / total:.1%}")
    return table


def check_plottable(path: Path) -> None:
    formats = import_module("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"the name of a plot must end in one of .{', .'.join(formats)}")


def plot(results: Sequence[Measurement], title: str, path: Path) -> None:
    """A line of times for each contestant. The file's suffix picks its format."""
    figure = import_module("matplotlib.figure").Figure(layout="constrained")
    axes = figure.subplots()
    races = [each.race or {OURS: each.median} for each in results]
    for label in dict.fromkeys(label for race in races for label in race):
        seconds = [race.get(label, float("nan")) for race in races]
        axes.plot([each.name for each in results], seconds, marker="o", label=label)
    axes.set(title=title, ylabel="seconds a call", yscale="log")
    axes.tick_params(axis="x", labelrotation=20)
    axes.legend()
    figure.savefig(path)
