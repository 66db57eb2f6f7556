"""Appointments and tasks, with their recurrence, as iCalendar components."""

import math
from calendar import monthrange
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from dateutil.rrule import rrulestr
from icalendar import Alarm, Calendar, Component, Event, Todo, vCategory, vRecur, vText

from syncd import __version__
from syncd.errors import InvalidInput
from syncd.tools.export.records import NOTE_BLOB, NOTE_TEXT, Fields
from syncd.wince.databases import Property, ValueType
from syncd.wince.recurrence import Changed, ChangedOccurrence, Period, Recurrence, parse_recurrence

_SUBJECT = 0x0037

_SENSITIVITY, _BUSY_STATUS, _PRIORITY, _LOCATION = 0x0004, 0x000F, 0x0026, 0x4208
_START, _START_DAY, _MINUTES, _TYPE = 0x420D, 0x4212, 0x4213, 0x4215
_PATTERN, _REPEATS = 0x4015, 0x4223
_TASK_START, _TASK_DUE, _TASK_DONE = 0x4104, 0x4105, 0x410F
_REMINDER_MINUTES, _REMINDER_ON, _REMINDER_SOUND, _REMINDER_OPTIONS = 0x4501, 0x4503, 0x4509, 0x450A

_MAY_BE_LOCAL_TIME = "check that hour, since a handheld may store local time instead"
_END_OF_DAY = time(23, 59)
_IS_ALL_DAY = {1: True, 2: False}
_CLASSES = {0: "PUBLIC", 1: "PRIVATE", 2: "PRIVATE", 3: "CONFIDENTIAL"}
_BUSY_STATUSES = {0: "FREE", 1: "TENTATIVE", 2: "BUSY", 3: "OOF"}
# High, normal and low; and from Windows CE 1, the characters 1 to 9.
_PRIORITIES = {1: 1, 2: 5, 3: 9} | {0x2030 + digit: digit for digit in range(1, 10)}
_CHANGED_PROPERTIES = {
    Changed.SUBJECT: (_SUBJECT, ValueType.TEXT),
    Changed.REMINDER_MINUTES: (_REMINDER_MINUTES, ValueType.I32),
    Changed.REMINDER_ON: (_REMINDER_ON, ValueType.I32),
    Changed.LOCATION: (_LOCATION, ValueType.TEXT),
    Changed.BUSY_STATUS: (_BUSY_STATUS, ValueType.I32),
    Changed.TYPE: (_TYPE, ValueType.I32),
    Changed.NOTES: (NOTE_BLOB, ValueType.BLOB),
}

# It is told why a repeating record is written only once.
OnLostRecurrence = Callable[[str], None]

_WEEKDAYS = ("SU", "MO", "TU", "WE", "TH", "FR", "SA")
_LAST = 5
_LONGEST_MONTH = 31
_COMMON_YEAR = 2001


class _Text(vText):
    """vText takes a backslash and an N for a line break, which spoils a path such as \\Network."""

    def to_ical(self) -> bytes:
        return rb"\\".join(vText(part).to_ical() for part in self.split("\\"))


def to_calendar(components: list[Component]) -> bytes:
    calendar = Calendar()
    calendar.add("prodid", f"-//syncd//syncd {__version__}//EN")
    calendar.add("version", "2.0")
    for component in components:
        calendar.add_component(component)
    return bytes(calendar.to_ical())


def subject_and_time(fields: Fields) -> tuple[str, str]:
    return fields.text(_SUBJECT), str(fields.moment(_START) or fields.moment(_TASK_DUE) or "")


def to_events(fields: Fields, uid: str, on_lost: OnLostRecurrence) -> list[Component]:
    """The appointment, and one more event for each of its occurrences that was changed."""
    start = fields.moment(_START)
    length = timedelta(minutes=max(fields.number(_MINUTES) or 0, 0))
    fields.moment(_START_DAY)  # It only repeats the start.
    marked_as_repeating, blob = fields.number(_REPEATS), fields.blob(_PATTERN)
    try:
        if blob and marked_as_repeating != 0:
            return _series(fields, uid, parse_recurrence(blob, has_times=True))
        if marked_as_repeating:
            on_lost("its recurrence is in an unknown form")
    except InvalidInput as error:
        on_lost(error.message)
    first = fields.day(_START) if _is_all_day(fields) else start
    if first is None:
        raise InvalidInput("it has no start")
    if isinstance(first, datetime):
        fields.guesses[_MAY_BE_LOCAL_TIME] = f"{first:%Y-%m-%d %H:%M} UTC"
    return [_event(fields, uid, first, length)]


def to_todos(fields: Fields, uid: str, on_lost: OnLostRecurrence) -> list[Component]:
    todo = _described(Todo(), fields, uid)
    start, due = fields.day(_TASK_START), fields.day(_TASK_DUE)
    marked_as_repeating, blob = fields.number(_REPEATS), fields.blob(_PATTERN)
    rule = last_day = None
    try:
        if blob:
            pattern = parse_recurrence(blob, has_times=False)
            start = start or due or first_occurrence(pattern).date()
            rule, last_day = endless_rule(pattern), pattern.last_day and pattern.last_day.date()
        elif marked_as_repeating:
            on_lost("its recurrence is in an unknown form")
    except InvalidInput as error:
        on_lost(error.message)
    if start and due and due <= start:
        # RFC 5545 wants DUE later than DTSTART, and both of them and UNTIL in the same form.
        start, due = datetime.combine(due, time()), datetime.combine(due, _END_OF_DAY)
        last_day = last_day and datetime.combine(last_day, _END_OF_DAY)
    if rule:
        todo.add("rrule", rule | ({"UNTIL": last_day} if last_day else {}))
    # The same id holds both a flag and a time.
    is_done, done_at = fields.number(_TASK_DONE), fields.moment(_TASK_DONE)
    if is_done is None:
        is_done = done_at is not None
    _add(todo, dtstart=start, due=due, priority=fields.choice(_PRIORITY, _PRIORITIES))
    _add(todo, status="COMPLETED" if is_done else "NEEDS-ACTION", completed=is_done and done_at)
    # When a task's reminder rings is not known, so one that is switched on is reported instead.
    if fields.choice(_REMINDER_ON, {0: "off"}):
        _skip_reminder(fields)
    return [todo]


def _series(fields: Fields, uid: str, pattern: Recurrence) -> list[Component]:
    """Its times have no zone, so that it stays at the same hour when the clocks change."""

    def on(day: datetime) -> date:
        start = datetime.combine(day, time()) + pattern.time_of_day
        return day.date() if _is_all_day(fields) else start

    first = first_occurrence(pattern)
    series, rule = _event(fields, uid, on(first), pattern.duration), endless_rule(pattern)
    if pattern.count:
        rule["COUNT"] = pattern.count
    elif pattern.last_day:
        rule["UNTIL"] = on(pattern.last_day)
    series.add("rrule", rule)
    changed_days = {change.original_start.date() for change in pattern.changed}
    for day in pattern.exception_days:
        if day.date() not in changed_days:
            series.add("exdate", on(day))
    events = [series]
    for change in pattern.changed:
        events.append(_changed_event(fields, uid, change))
        events[-1].add("recurrence-id", on(change.original_start))
    return events


def _changed_event(fields: Fields, uid: str, change: ChangedOccurrence) -> Component:
    own = [Property(*_CHANGED_PROPERTIES[field], value) for field, value in change.values.items()]
    if Changed.NOTES in change.values:
        own.append(Property(NOTE_TEXT, ValueType.TEXT, ""))
    fields = fields.with_values(*own)
    start = change.start.date() if _is_all_day(fields) else change.start
    return _event(fields, uid, start, max(change.end - change.start, timedelta()))


def _is_all_day(fields: Fields) -> bool:
    return bool(fields.choice(_TYPE, _IS_ALL_DAY))


def _event(fields: Fields, uid: str, start: date, length: timedelta) -> Component:
    event = _described(Event(), fields, uid)
    if not isinstance(start, datetime):
        # Two whole days are stored as 2880 minutes by some systems, and as 1441 by others.
        length = timedelta(days=math.ceil(length / timedelta(days=1)) or 1)
    _add(event, dtstart=start, dtend=length and start + length, location=fields.text(_LOCATION))
    if status := fields.choice(_BUSY_STATUS, _BUSY_STATUSES):
        event.add("transp", "TRANSPARENT" if status == "FREE" else "OPAQUE")
        event.add("x-microsoft-cdo-busystatus", status)
    if fields.number(_REMINDER_ON):
        alarm = Alarm()
        alarm.add("trigger", timedelta(minutes=-(fields.number(_REMINDER_MINUTES) or 0)))
        _add(alarm, action="DISPLAY", description=fields.text(_SUBJECT) or "Reminder")
        event.add_component(alarm)
    else:
        _skip_reminder(fields)
    return event


def _skip_reminder(fields: Fields) -> None:
    """A reminder that is switched off still has its settings, which mean nothing."""
    fields.number(_REMINDER_MINUTES)
    fields.number(_REMINDER_OPTIONS)
    fields.text(_REMINDER_SOUND)


def _described(component: Component, fields: Fields, uid: str) -> Component:
    _add(component, uid=uid, dtstamp=datetime.now(UTC), summary=fields.text(_SUBJECT))
    _add(component, description=fields.note(), **{"class": fields.choice(_SENSITIVITY, _CLASSES)})
    if names := fields.categories():
        component["categories"] = categories = vCategory([])
        categories.cats = [_Text(name) for name in names]
    return component


def _add(component: Component, **values: object) -> None:
    for name, value in values.items():
        if value:
            component.add(name, _Text(value) if isinstance(value, str) else value)


def endless_rule(pattern: Recurrence) -> dict[str, Any]:
    """The parts of an RRULE, other than its end."""
    rule: dict[str, Any] = {"FREQ": "MONTHLY", "INTERVAL": pattern.interval}
    if pattern.weekdays:
        rule["BYDAY"] = [_WEEKDAYS[day] for day in pattern.weekdays]
    if pattern.period is Period.DAYS:
        return rule | {"FREQ": "DAILY"}
    if pattern.period is Period.WEEKS:
        return rule | {"FREQ": "WEEKLY", "WKST": _WEEKDAYS[pattern.week_start]}
    if pattern.month:
        rule |= {"FREQ": "YEARLY", "INTERVAL": pattern.interval // 12 or 1}
        rule["BYMONTH"] = pattern.month
    if pattern.period is Period.MONTHS_BY_WEEKDAY:
        position = -1 if pattern.position == _LAST else pattern.position
        if len(pattern.weekdays) == 1:
            return rule | {"BYDAY": f"{position}{rule['BYDAY'][0]}"}
        return rule | {"BYSETPOS": position}
    shortest_month = monthrange(_COMMON_YEAR, pattern.month or 2)[1]
    if pattern.position <= shortest_month:
        return rule | {"BYMONTHDAY": pattern.position}
    # In a month without that day, Outlook takes the last day, where iCalendar would skip it.
    if pattern.month or pattern.position == _LONGEST_MONTH:
        return rule | {"BYMONTHDAY": -1}
    # Only this form says it for the 29th and 30th, though some readers ignore its BYSETPOS.
    days = list(range(shortest_month, pattern.position + 1))
    return rule | {"BYMONTHDAY": days, "BYSETPOS": -1}


def first_occurrence(pattern: Recurrence) -> datetime:
    """The pattern may start on a day that it does not match, which iCalendar does not allow."""
    rule = vRecur(endless_rule(pattern)).to_ical().decode()
    for occurrence in rrulestr(rule, dtstart=pattern.first_day):
        return occurrence
    raise InvalidInput("its recurrence never occurs")
