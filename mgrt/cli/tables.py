"""The tables that the commands print."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mgrt.cli.comparison import Comparison


def printable(text: str) -> str:
    """A model's names may hold anything, and must not control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Prints plain text. Like a table, it ends the command quietly if its reader has gone."""
    Console().out(printable(text), highlight=False)


def new_table(first: str, *others: str) -> Table:
    """A table with a column of names, and then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(header, justify="right", overflow="fold")
    return table


def format_time(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if rounded >= size:
            return f"{rounded / size:.3g} {unit}"
    return f"{rounded * 1e9:.3g} ns"


def mean_ratio(comparisons: Sequence[Comparison]) -> float | None:
    """The geometric mean of the ratios that there are."""
    ratios = [each.ratio for each in comparisons if each.ratio is not None]
    return statistics.geometric_mean(ratios) if ratios else None


def comparison_table(heading: str, comparisons: Sequence[Comparison]) -> Table:
    """A row for each piece of work, with the best time in bold, and the geometric mean."""
    labels = list(dict.fromkeys(label for each in comparisons for label in each.seconds))
    table = new_table(heading, *labels, "ratio", "error")
    for each in comparisons:
        best = min(each.seconds.values())
        cells = {
            label: Text(format_time(seconds), "bold" if seconds == best else "")
            for label, seconds in each.seconds.items()
        }
        times = [cells.get(label, "") for label in labels]
        table.add_row(Text(each.name), *times, _format_ratio(each.ratio), f"{each.error:.0e}")
    if len(comparisons) > 1 and (mean := mean_ratio(comparisons)):
        table.add_row("geometric mean", *[""] * len(labels), _format_ratio(mean), style="bold")
    return table


def _format_ratio(ratio: float | None) -> Text:
    return Text("") if ratio is None else Text(f"{ratio:.2f}x", "green" if ratio >= 1 else "red")
