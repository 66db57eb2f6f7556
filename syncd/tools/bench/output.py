"""The tables, bars and CSV of `syncctl bench`."""

import math
import sys
from collections import Counter
from collections.abc import Sequence

from syncd.cli.output import print_csv, print_line, print_table
from syncd.tools.bench.results import DeviceResult, Figure
from syncd.util.text import count_of, format_size

BAR_CELLS = 16
BUSY_HOST = 1.2

_EIGHTHS = " ▏▎▍▌▋▊▉"
_PREFIXES = ("n", "µ", "m", "", "k", "M", "G", "T", "P")
_UNFLAGGED = {
    "same": "within the noise",
    "unknown": "with too few samples to judge",
    "": "not measured there",
}
_CSV_PARAMETERS = ("type", "size_bytes", "arguments", "lines", "paths", "neighbours")
_CSV_FIELDS = (
    *("unit", "median", "spread", "minimum", "maximum", "samples"),
    *("limit", "kernel", "timer", "host_slowdown"),
)
_CSV_CHANGE = ("old_median", "ratio", "verdict")


def print_figures(result: DeviceResult, baseline: DeviceResult | None, *, first: bool) -> None:
    if not first:
        print_line()
    print_line(f"{_label(result)}: {_describe(result)}")
    series: dict[tuple[str, str], list[Figure]] = {}
    for figure in result.figures:
        series.setdefault((figure.test, figure.name), []).append(figure)
    for figures in series.values():
        print_line()
        _print_series(figures)
    print_line()
    for what in result.skipped:
        print_line(f"Skipped {what}")
    if disturbed := sum((figure.host_slowdown or 1) > BUSY_HOST for figure in result.figures):
        print_line(f"The host was busy: other programs slowed {count_of(disturbed, 'figure')}")
    if baseline:
        print_line(f"Against {_describe(baseline)}: {_count_changes(result)}")
    ending = "failed after" if result.error else "in"
    print_line(f"{count_of(len(result.figures), 'figure')} {ending} {result.seconds:.1f} s")
    sys.stdout.flush()


def print_figures_csv(results: Sequence[DeviceResult]) -> None:
    print_csv(
        ("device", "device_name", "test", "name", *_CSV_PARAMETERS, *_CSV_FIELDS, *_CSV_CHANGE),
        (
            (
                *(_label(result), result.name, figure.test, figure.name),
                *(figure.parameters.get(name) for name in _CSV_PARAMETERS),
                *(getattr(figure, name) for name in _CSV_FIELDS),
                *(getattr(figure.change, name, None) for name in _CSV_CHANGE),
            )
            for result in results
            for figure in result.figures
        ),
    )


def format_amount(amount: float, unit: str) -> str:
    """Three figures and a decimal prefix: `3.05 TB/s`, `12.0 µs`."""
    rounded = float(f"{amount:.3g}")
    power = 0 if unit == "x" or not rounded else math.floor(math.log10(rounded) / 3)
    power = min(max(power, -3), 5)
    digits = f"{rounded / 1000**power:#.3g}".removesuffix(".")
    return f"{digits} {_PREFIXES[power + 3]}{unit}"


def draw_bar(share: float) -> str:
    whole, eighths = divmod(max(round(share * BAR_CELLS * 8), 1), 8)
    if sys.stdout.encoding.lower() != "utf-8":
        return "#" * max(whole, 1)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()


def _print_series(figures: list[Figure]) -> None:
    """Figures of one name. What they share goes in the heading, so that rows fit 80 columns."""
    first = figures[0]
    one_kernel = all(figure.kernel == first.kernel for figure in figures)
    remarks = [first.kernel] if one_kernel else []
    if first.timer == "host":
        remarks.append("by the host's clock")
    if limit := max(figure.limit or 0 for figure in figures):
        remarks.append(f"hardware limit {format_amount(limit, first.unit)}")
    print_line(f"{first.test}: {first.name}" + (f" ({', '.join(remarks)})" if remarks else ""))

    is_sweep = len({figure.parameters.get("size_bytes") for figure in figures}) > 1
    longest = max(figure.median for figure in figures)
    rows = [
        (
            f"  {_case(figure)}",
            format_amount(figure.median, figure.unit),
            _spread(figure),
            draw_bar(figure.median / longest) if is_sweep else "",
            f"{figure.median / figure.limit:.0%} of limit" if figure.limit else "",
            _change(figure),
            "" if one_kernel else figure.kernel,
        )
        for figure in figures
    ]
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    print_table(None, zip(*columns, strict=True), right=(1, 2))


def _case(figure: Figure) -> str:
    words = []
    for name, value in figure.parameters.items():
        if isinstance(value, str):
            words.append(value)
        elif name == "size_bytes":
            words.append(format_size(value))
        else:
            words.append(count_of(value, name.removesuffix("s")))
    return ", ".join(words)


def _spread(figure: Figure) -> str:
    return f"±{figure.spread / figure.median:.1%}" if figure.samples > 1 and figure.median else "-"


def _change(figure: Figure) -> str:
    if figure.change is None or figure.change.verdict not in ("better", "worse"):
        return ""
    return f"{figure.change.ratio - 1:+.0%} {figure.change.verdict}"


def _count_changes(result: DeviceResult) -> str:
    counts = Counter(figure.change.verdict if figure.change else "" for figure in result.figures)
    parts = [f"{counts[verdict]} {verdict}" for verdict in ("better", "worse")]
    parts += [
        f"{counts[verdict]} {words}" for verdict, words in _UNFLAGGED.items() if counts[verdict]
    ]
    return ", ".join(parts)


def _label(result: DeviceResult) -> str:
    return result.path.rpartition("/")[2]


def _describe(result: DeviceResult) -> str:
    return f"{result.name} ({result.platform}, driver {result.driver})"
