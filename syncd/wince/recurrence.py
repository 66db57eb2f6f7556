"""Pocket Outlook's recurrence pattern: the blob that says when an appointment or task repeats.

The layout is the one that SynCE's librra reads. All its times are wall-clock times.
"""

import struct
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum
from io import BytesIO

from syncd.errors import InvalidInput

_SIGNATURE = 0x3004
_SHOWN_AS_DAILY, _SHOWN_AS_YEARLY = 0x200A, 0x200D
_ENDS_ON_DATE, _ENDS_AFTER_COUNT = 1, 2
_MINUTES_A_DAY = 24 * 60
_MAX_INTERVAL = 9999
_MAX_COUNT = 2**31 - 1


class Period(IntEnum):
    DAYS = 0
    WEEKS = 1
    MONTHS_BY_DATE = 2
    MONTHS_BY_WEEKDAY = 3


class Changed(IntEnum):
    """What a single occurrence can have of its own, in the order of the blob."""

    SUBJECT = 0x1
    REMINDER_MINUTES = 0x4
    REMINDER_ON = 0x8
    LOCATION = 0x10
    BUSY_STATUS = 0x20
    TYPE = 0x80
    NOTES = 0x100


@dataclass(frozen=True)
class ChangedOccurrence:
    start: datetime
    end: datetime
    original_start: datetime
    values: dict[Changed, int | str | bytes]


@dataclass(frozen=True)
class Recurrence:
    """Weekdays count from Sunday, as 0. A yearly pattern is a monthly one that has a `month`."""

    period: Period
    interval: int
    weekdays: list[int]
    position: int
    """The day of the month; or which of its `weekdays`, where 5 means the last."""
    month: int | None
    week_start: int
    first_day: datetime
    """The first occurrence is on this day or later."""
    last_day: datetime | None
    count: int | None
    exception_days: list[datetime]
    """The days whose occurrence was deleted or changed."""
    time_of_day: timedelta
    duration: timedelta
    changed: list[ChangedOccurrence]


def parse_recurrence(data: bytes, *, has_times: bool) -> Recurrence:
    """`has_times` is for appointments. A task's pattern is read only as far as its end date."""
    try:
        return _parse(BytesIO(data), has_times)
    except struct.error as error:
        raise InvalidInput("its recurrence is cut short") from error
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"its recurrence is not understood: {error}") from error


def _parse(blob: BytesIO, has_times: bool) -> Recurrence:
    signature, shown_as, kind, month_offset, interval, after_completion = _read(blob, "H2xH4I")
    if signature != _SIGNATURE:
        raise ValueError(f"it starts with {signature:#x}")
    if after_completion and not has_times:
        raise ValueError("it counts from each completion")
    period = Period(kind)
    weekdays, position = _read_days(blob, period)
    flags, count, week_start = _read(blob, "3I")
    exception_days = _read_moments(blob)
    _read_moments(blob)  # The new days of the changed occurrences, which come again below.
    first_day, last_day = map(_moment, _read(blob, "2I"))
    start, end, changes = _read(blob, "8x2IH") if has_times else (0, 0, 0)
    if period is Period.DAYS:
        interval //= _MINUTES_A_DAY
    elif shown_as == _SHOWN_AS_DAILY:  # "Every weekday"
        interval = 1
    if not 0 < interval <= _MAX_INTERVAL or end < start:
        raise ValueError("its interval or its times are impossible")
    if flags & 3 == _ENDS_AFTER_COUNT and count > _MAX_COUNT:
        raise ValueError("its number of occurrences is impossible")
    month = _moment(month_offset).month
    # librra writes no month for "the first Monday in March", but starts the pattern on that day.
    starts_on_match = first_day.day <= 7 and first_day.isoweekday() % 7 in weekdays
    if position == 1 and not month_offset and starts_on_match:
        month = first_day.month
    return Recurrence(
        period=period,
        interval=interval,
        weekdays=weekdays,
        position=position,
        month=month if shown_as == _SHOWN_AS_YEARLY else None,
        week_start=week_start % 7,
        first_day=first_day.replace(hour=0, minute=0),
        last_day=last_day if flags & 3 in (_ENDS_ON_DATE, _ENDS_AFTER_COUNT) else None,
        count=count if flags & 3 == _ENDS_AFTER_COUNT else None,
        exception_days=exception_days,
        time_of_day=timedelta(minutes=start),
        duration=timedelta(minutes=end - start),
        changed=[_read_change(blob) for _ in range(changes)],
    )


def _read_days(blob: BytesIO, period: Period) -> tuple[list[int], int]:
    weekdays, position = [], 0
    if period in (Period.WEEKS, Period.MONTHS_BY_WEEKDAY):
        (mask,) = _read(blob, "I")
        if not (weekdays := [day for day in range(7) if mask >> day & 1]):
            raise ValueError("it has no weekday")
    if period in (Period.MONTHS_BY_DATE, Period.MONTHS_BY_WEEKDAY):
        (position,) = _read(blob, "I")
        if not 1 <= position <= (5 if weekdays else 31):
            raise ValueError(f"no month has a day at position {position}")
    return weekdays, position


def _read_change(blob: BytesIO) -> ChangedOccurrence:
    start, end, original, fields = _read(blob, "3IH")
    if unknown := fields & ~sum(Changed):
        raise ValueError(f"an occurrence has the unknown fields {unknown:#x}")
    values = {field: _read_value(blob, field) for field in Changed if fields & field}
    return ChangedOccurrence(_moment(start), _moment(end), _moment(original), values)


def _read_value(blob: BytesIO, field: Changed) -> int | str | bytes:
    if field in (Changed.SUBJECT, Changed.LOCATION):
        (length,) = _read(blob, "2xH")
        return _take(blob, 2 * length).decode("utf-16-le", "replace")
    (number,) = _read(blob, "I")
    return _take(blob, number) if field is Changed.NOTES else number


def _read_moments(blob: BytesIO) -> list[datetime]:
    (count,) = _read(blob, "I")
    return [_moment(minutes) for (minutes,) in struct.iter_unpack("<I", _take(blob, 4 * count))]


def _read(blob: BytesIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", blob.read(struct.calcsize(f"<{layout}")))


def _take(blob: BytesIO, size: int) -> bytes:
    if len(data := blob.read(size)) < size:
        raise struct.error
    return data


def _moment(minutes: int) -> datetime:
    return datetime(1601, 1, 1) + timedelta(minutes=minutes)
