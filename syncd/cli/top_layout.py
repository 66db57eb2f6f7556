"""The snapshots of `syncctl top`, as lines of text that fit a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from rich.text import Text

from syncd.cli.connecting import Host, about, host_cell, target
from syncd.cli.device_text import (
    WAITER_HEADER,
    age_if_stale,
    describe_activity,
    describe_idleness,
    describe_process,
    holder_age,
    waiter_row,
)
from syncd.cli.top_monitor import Row, Snapshot
from syncd.models import (
    AcceleratorInfo,
    AcceleratorUsage,
    Activity,
    HandheldInfo,
    HandheldUsage,
    State,
)
from syncd.util.durations import format_time
from syncd.util.text import format_size, printable

_LABEL_WIDTH = 6
_BAR_WIDTH = 6
_HISTORY_WIDTH = 8
# The columns to the right of an accelerator's name, at their narrowest.
_FIGURES_WIDTH = 52
_WIDEST_NAME = 40
_LOW_BATTERY_PERCENT = 20
_UNKNOWN = "-"
_ACTIVITY_STYLES: dict[str | None, str] = {
    Activity.KEPT: "cyan",
    Activity.UNKNOWN: "yellow",
    Activity.USED_BY_ANOTHER: "bold red",
    Activity.RESERVED: "cyan",
    Activity.RESERVED_BUT_IDLE: "yellow",
    Activity.UNRESERVED_USE: "bold red",
}


_HostRows = Sequence[tuple[Host, Row]]


def host_width() -> int:
    """Of the HOST column and its gap."""
    return max(len(str(host)) for host in ("HOST", *target.hosts)) + 1 if target.several else 0


@dataclass(frozen=True)
class Layout:
    """A compact layout gives each accelerator two lines, and puts handhelds side by side."""

    width: int
    ascii_only: bool = False
    compact: bool = False
    # The user to whom the snapshots were narrowed.
    user: str | None = None

    def lines(self, *snapshots: Snapshot) -> list[Text]:
        rows = [(snapshot.host, row) for snapshot in snapshots for row in snapshot.rows]
        accelerators = [each for each in rows if isinstance(each[1].device, AcceleratorInfo)]
        others = [each for each in rows if not isinstance(each[1].device, AcceleratorInfo)]
        lines = [line for snapshot in snapshots for line in self._notices(snapshot)]
        if accelerators:
            lines += self._accelerators(accelerators)
        if any(snapshot.waiters for snapshot in snapshots):
            lines += [*([Text()] if accelerators else []), *self._queue(snapshots)]
        if others and self.compact:
            lines += self._handheld_grid(others)
        elif others:
            lines += [*([Text()] if lines else []), *self._handhelds(others)]
        if self.user and not rows:
            lines.append(_text(f"No device shown is held or used by {self.user}."))
        return lines

    def _notices(self, snapshot: Snapshot) -> Iterator[Text]:
        notices = [f"{each.kind} {each.source}: {each.message}" for each in snapshot.problems]
        for notice in filter(None, (snapshot.trouble, *notices)):
            yield _text(about(snapshot.host, notice), "red")
        if not (snapshot.rows or snapshot.trouble or self.user):
            empty = "No devices are connected. `syncctl doctor` may say why."
            yield _text(about(snapshot.host, empty))

    def _queue(self, snapshots: Sequence[Snapshot]) -> Iterator[Text]:
        table = [[Text(title, "bold") for title in (*host_cell("HOST"), *WAITER_HEADER)]]
        for snapshot in snapshots:
            rows = ([*host_cell(snapshot.host), *waiter_row(each)] for each in snapshot.waiters)
            table += [[_text(str(cell)) for cell in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
        return (self._columns(cells, widths) for cells in table)

    def _accelerators(self, rows: _HostRows) -> Iterator[Text]:
        indent = host_width() + _LABEL_WIDTH
        room = self.width - indent - _FIGURES_WIDTH
        longest = max(_text(row.device.name).cell_len for _, row in rows)
        name_width = max(min(longest, _WIDEST_NAME, room), len("NAME"))
        extra = min(max(room - name_width, 0) // 3, 20)
        bar, history = _BAR_WIDTH + extra, _HISTORY_WIDTH + extra
        widths = (_LABEL_WIDTH, name_width, bar + 5, history, bar + 11, 4, 5)
        titles = ("DEVICE", "NAME", "LOAD", "HISTORY", "MEMORY", "TEMP", "POWER")
        yield self._header(titles, widths)
        for host, row in rows:
            usage = row.usage if isinstance(row.usage, AcceleratorUsage) else AcceleratorUsage()
            cells = [
                _text(row.device.label),
                _text(row.device.name, "bold"),
                self._load(usage, bar),
                self._history(row, history),
                self._memory(usage, bar),
                Text(_figure(usage.temperature_celsius, "C").rjust(4)),
                Text(_figure(usage.power_watts, "W").rjust(5)),
            ]
            yield _host(host) + self._columns(cells, widths)
            for detail in self._details(row, usage):
                yield Text(" " * (indent + 1)) + detail

    def _details(self, row: Row, usage: AcceleratorUsage) -> list[Text]:
        largest_first = sorted(usage.processes or (), key=lambda each: -(each.memory_bytes or 0))
        processes = [_text(describe_process(process)) for process in largest_first]
        status = [text] if (text := _status(row, with_why=not (self.compact and processes))) else []
        if not self.compact or not processes:
            return status + processes
        more = [Text(f"1 of {len(processes)}:", "dim")] if len(processes) > 1 else []
        return [Text("  ").join([*status, *more, processes[0]])]

    def _load(self, usage: AcceleratorUsage, bar: int) -> Text:
        if usage.busy_percent is None:
            return Text("asleep" if usage.asleep else _UNKNOWN, "dim")
        return self._bar(usage.busy_percent / 100, bar, "green") + f"{usage.busy_percent:4.0f}%"

    def _memory(self, usage: AcceleratorUsage, bar: int) -> Text:
        used, free = usage.memory_used_bytes, usage.memory_free_bytes
        if used is None or free is None or not used + free:
            return Text(_UNKNOWN if used is None else f"{format_size(used)} used", "dim")
        figures = f"{_gibibytes(used)}/{_gibibytes(used + free)}G"
        return self._bar(used / (used + free), bar, "blue") + f" {figures:>10}"

    def _history(self, row: Row, width: int) -> Text:
        levels = "_.-=*#" if self.ascii_only else "▁▂▃▄▅▆▇"
        marks = (
            " " if load is None else levels[round(load / 100 * (len(levels) - 1))]
            for load in list(row.loads)[-width:]
        )
        return Text("".join(marks).rjust(width), "green")

    def _handhelds(self, rows: _HostRows) -> Iterator[Text]:
        name_width = max(len("NAME"), *(_text(row.device.name).cell_len for _, row in rows))
        widths = (_LABEL_WIDTH, min(name_width, self.width // 4), _BAR_WIDTH + 13, 9, self.width)
        titles = ("DEVICE", "NAME", "BATTERY", "FREE", "")
        yield self._header(titles, widths)
        for host, row in rows:
            usage = row.usage if isinstance(row.usage, HandheldUsage) else HandheldUsage()
            battery, free = Text(_UNKNOWN, "dim"), usage.storage_free_bytes
            if (percent := usage.battery_percent) is not None:
                battery = self._bar(percent / 100, _BAR_WIDTH, _battery_style(percent))
                battery += f"{percent:4}%"
            cells = [
                _text(row.device.label),
                _text(row.device.name, "bold"),
                battery + (" mains" if usage.on_ac else ""),
                Text(_UNKNOWN if free is None else format_size(free)),
                Text("; ").join(_handheld_notes(row)),
            ]
            yield _host(host) + self._columns(cells, widths)

    def _handheld_grid(self, rows: _HostRows) -> Iterator[Text]:
        name_width = min(max(_text(row.device.name).cell_len for _, row in rows), 14)
        cells = [_host(host) + self._handheld_cell(row, name_width) for host, row in rows]
        count = max((self.width + 1) // (cells[0].cell_len + 1), 1)
        height = -(-len(cells) // count)
        yield Text(
            "HANDHELDS: battery (+ on mains, ~ old reading), free storage; * reserved", "bold"
        )
        columns = [cells[start : start + height] for start in range(0, len(cells), height)]
        for line in zip_longest(*columns, fillvalue=Text()):
            yield Text(" ").join(line)

    def _handheld_cell(self, row: Row, name_width: int) -> Text:
        usage = row.usage if isinstance(row.usage, HandheldUsage) else HandheldUsage()
        percent, free = usage.battery_percent, usage.storage_free_bytes
        mark = "~" if age_if_stale(usage) else "+" if usage.on_ac else " "
        storage = _UNKNOWN if free is None else _short_size(free)
        figures = Text(_figure(percent, "%").rjust(4), _battery_style(percent))
        figures += f"{mark}{storage:>4}"
        if row.device.state != State.READY:
            figures = Text("locked".rjust(9), "yellow")
        name = self._fit(_text(row.device.name, "bold"), name_width)
        return name + Text("*" if row.device.holder else " ", "cyan") + figures + " "

    def _bar(self, share: float, width: int, style: str) -> Text:
        # A mark that filled its cell would join the bars of neighbouring rows.
        full, empty = "#." if self.ascii_only else "■·"
        filled = round(share * width)
        return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))

    def _header(self, titles: Sequence[str], widths: Sequence[int]) -> Text:
        line = _host("HOST") + self._columns([Text(title) for title in titles], widths)
        line.stylize("bold")
        return line

    def _columns(self, cells: Sequence[Text], widths: Sequence[int]) -> Text:
        line = Text(" ").join(map(self._fit, cells, widths))
        line.rstrip()
        return line

    def _fit(self, text: Text, width: int) -> Text:
        text.truncate(width, overflow=self.overflow, pad=True)
        return text

    @property
    def overflow(self) -> Literal["crop", "ellipsis"]:
        return "crop" if self.ascii_only else "ellipsis"


def _host(host: Host) -> Text:
    return _text("".join(host_cell(host)).ljust(host_width()))


def _status(row: Row, *, with_why: bool = True) -> Text:
    activity = row.usage.activity
    words = "" if activity == Activity.OUT_OF_SERVICE else describe_activity(row.usage)
    if holder := row.device.holder:
        # These two reasons end with the holder's name.
        if activity not in (Activity.RESERVED_BUT_IDLE, Activity.USED_BY_ANOTHER):
            unknown = f"{words}; " if activity == Activity.UNKNOWN else ""
            words = f"{unknown}reserved by {holder.user}"
        if age := holder_age(holder):
            words += f" for {age}"
        if idle := describe_idleness(holder, row.usage):
            words += f", {idle}"
        if holder.until:
            words += f", until {format_time(holder.until)}"
        if holder.why and with_why:
            words += f" ({holder.why})"
    if why := row.device.out_of_service:
        drained = f"out of service ({why})" if with_why else "out of service"
        return _text("; ".join(filter(None, (drained, words))), "red")
    return _text(words, _ACTIVITY_STYLES.get(activity, ""))


def _handheld_notes(row: Row) -> Iterator[Text]:
    if not isinstance(row.device, HandheldInfo):
        yield _text(row.device.kind)
    if row.device.state != State.READY:
        yield _text(row.device.state, "yellow")
    if status := _status(row):
        yield status
    if age := age_if_stale(row.usage):
        yield Text(f"read {age} ago", "dim")


def _battery_style(percent: int | None) -> str:
    return "red" if percent is not None and percent < _LOW_BATTERY_PERCENT else "green"


def _text(text: str, style: str = "") -> Text:
    """Names and commands come from devices and users, so they are never read as markup."""
    return Text.assemble((printable(text), style))


def _figure(value: float | None, unit: str) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}{unit}"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f}" if size < 10 * 2**30 else f"{size / 2**30:.0f}"


def _short_size(size: int) -> str:
    """`12M`, in at most four characters."""
    scaled, unit = float(size), "B"
    for larger in "KMGT":
        if scaled >= 999.5:
            scaled, unit = scaled / 1024, larger
    return f"{scaled:.0f}{unit}"
