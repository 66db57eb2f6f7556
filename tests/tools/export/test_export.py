"""Each format is read back by the library that did not write it."""

import json
import re
from datetime import UTC, date, datetime, timedelta
from itertools import islice

import icalendar
import pytest
import vobject

from syncd.tools.export.exporting import KnownUids, convert
from syncd.tools.export.records import Kind, code_page_of
from syncd.wince.databases import Database, Record
from syncd.wince.registry_values import RegistryValue
from tests.support.databases import blob, database, number, text
from tests.tools.export.records import (
    DAILY,
    MONTHLY,
    WEEKLY,
    WITH_EXCEPTIONS,
    YEARLY,
    pattern,
    time,
)

MEETING = [text(0x37, "Survey"), time(0x420D, "2004-03-01 08:00"), number(0x4213, 90)]


def exported(kind, *records, code_page="cp1252"):
    data, report = convert(kind, database("", *records), KnownUids(), code_page)
    if kind is Kind.CONTACTS:
        return icalendar.Component.from_ical(data, multiple=True), report
    return list(vobject.readOne(data.decode(), validate=True).components()), report


def test_a_contact():
    record = [
        *(text(0x3A06, "Site"), text(0x3A11, "Öffice"), text(0x3A1C, "0700")),
        *(text(0x4045, "1 Pier\r\nUnit 2"), text(0x4046, "Leith"), text(0x4005, "Work, VIP")),
        *(time(0x4001, "1970-05-31 22:00"), blob(0x17, b"caf\xe9\r\nEND:VCARD\x03")),
        *(text(0x4317, "kept nowhere"), text(0x4318, "")),
    ]
    data, _ = convert(
        Kind.CONTACTS, database("", record, [text(0x3A11, "a;b")]), KnownUids(), "cp1252"
    )
    assert {
        "N:Öffice;Site;;;",
        r"N:a\;b;;;;",
        r"ADR;TYPE=WORK:;;1 Pier\nUnit 2;Leith;;;",
        "CATEGORIES:Work,VIP",
        "BDAY:1970-06-01",
    } <= set(data.decode().split("\r\n"))
    (card, bare), report = exported(Kind.CONTACTS, record, [text(0x3A16, "Acme\x1b\ud800")])
    # This reader leaves the escapes in a vCard's text as they are.
    assert (card["FN"], card["NOTE"]) == ("Site Öffice", r"café\nEND:VCARD")
    assert (card["TEL"], card["TEL"].params["TYPE"]) == ("0700", "CELL")
    assert bare["FN"].startswith("Acme ")
    assert (report.records, report.unmapped) == (2, {"unknown field (0x4317)": 1})


def test_a_contact_with_only_a_number_and_a_web_page():
    record = [text(0x3A08, "555"), text(0x4008, "http://example.org/a,b;c\nFN:x")]
    data, _ = convert(Kind.CONTACTS, database("", record), KnownUids())
    assert {"FN:555", "URL:http://example.org/a,b;c%0AFN:x"} <= set(data.decode().split("\r\n"))


@pytest.mark.parametrize("words", [r"see \Network\new; C:\New", "Привет, 日本語 😀" * 20])
def test_text_comes_back_as_it_was(words):
    record = [*MEETING[1:], text(0x37, words), text(0x1000, words), text(0x4005, r"A\N, B")]
    (event,), _ = exported(Kind.CALENDAR, record)
    assert event.summary.value == event.description.value == words
    assert event.categories.value == [r"A\N", "B"]


def test_notes_in_another_code_page_and_in_ink():
    notes = [[blob(0x17, "Привет".encode("cp1251"))], [blob(0x17, b"{\\pwi\x15\0\0")]]
    (typed, drawn), report = exported(Kind.CONTACTS, *notes, code_page="cp1251")
    assert (typed["NOTE"], "NOTE" in drawn) == ("Привет", False)
    assert report.unmapped == {"a note in ink or rich text (0x0017)": 1}


def test_an_appointment():
    more = [text(0x4208, "Pier, north"), text(0x1000, "a\r\nb"), number(4, 1), number(0xF, 0)]
    more += [number(0x4503, 1), number(0x4501, 15), text(0x4509, "Alarm1.wav")]
    (event,), report = exported(Kind.CALENDAR, MEETING + more)
    start = datetime(2004, 3, 1, 8, tzinfo=UTC)
    assert (event.dtstart.value, event.dtend.value) == (start, start + timedelta(minutes=90))
    assert (event.location.value, event.description.value) == ("Pier, north", "a\nb")
    assert (event.contents["class"][0].value, event.transp.value) == ("PRIVATE", "TRANSPARENT")
    assert event.valarm.trigger.value == timedelta(minutes=-15)
    assert report.unmapped == {"reminder sound (0x4509)": 1}


@pytest.mark.parametrize("start", ["2004-03-01 00:00", "2004-02-29 11:00", "2004-03-01 08:00"])
@pytest.mark.parametrize(("length", "days"), [(0, 1), (1, 1), (1440, 1), (1441, 2), (2880, 2)])
def test_an_all_day_event(start, length, days):
    record = [time(0x420D, start), number(0x4213, length), number(0x4215, 1)]
    (event,), _ = exported(Kind.CALENDAR, record)
    assert (event.dtstart.value, event.dtend.value) == (date(2004, 3, 1), date(2004, 3, 1 + days))


@pytest.mark.parametrize(
    ("repeats", "days"),
    [
        (pattern(DAILY, 0, 2880, [], "2004-03-01", count=2), "040301 040303"),
        (pattern(DAILY, 1, 1, [0x3E], "2004-03-05"), "040305 040308 040309"),
        (pattern(WEEKLY, 1, 2, [0b1010], "2004-03-02"), "040303 040315 040317"),
        (pattern(MONTHLY, 2, 1, [31], "2004-01-01"), "040131 040229 040331"),
        (pattern(MONTHLY, 2, 1, [30], "2004-01-01"), "040130 040229 040330"),
        (pattern(MONTHLY, 3, 1, [0x20, 5], "2004-01-01", until="2004-02-27"), "040130 040227"),
        (pattern(MONTHLY, 3, 3, [0x3E, 1], "2004-02-01"), "040202 040503 040802"),
        (pattern(YEARLY, 2, 12, [29], "2004-01-01", month=2), "040229 050228 060228"),
        (pattern(YEARLY, 3, 12, [0x10, 4], "2004-11-25", month=11), "041125 051124 061123"),
        (pattern(YEARLY, 3, 12, [0b10, 1], "2004-03-01"), "040301 050307 060306"),
        (pattern(YEARLY, 3, 12, [0b10, 1], "2004-03-02"), "050103 060102 070101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recurrence_falls_on_the_right_days(repeats, days):
    (event,), report = exported(Kind.CALENDAR, [*MEETING, blob(0x4015, repeats)])
    found = list(islice(event.getrruleset(addRDate=True), 3))
    assert found == [datetime.strptime(f"{day} 9", "%y%m%d %H") for day in days.split()]
    assert (event.dtend.value - found[0], report.failures) == (timedelta(hours=1), [])


@pytest.mark.parametrize(
    ("repeats", "day"),
    [
        (pattern(MONTHLY, 2, 1, [31], "2004-01-01"), -1),
        (pattern(YEARLY, 2, 12, [31], "2004-01-01", month=12), 31),
        (pattern(YEARLY, 2, 12, [29], "2004-01-01", month=2), -1),
    ],
    ids=["monthly", "new year's eve", "leap day"],
)
def test_a_month_s_last_day_needs_no_bysetpos_which_some_readers_ignore(repeats, day):
    (event,), _ = exported(Kind.CALENDAR, [*MEETING, blob(0x4015, repeats)])
    assert f"BYMONTHDAY={day}" in event.rrule.value.split(";")
    assert "BYSETPOS" not in event.rrule.value


def test_an_impossible_count_costs_only_the_recurrence():
    repeats = pattern(WEEKLY, 1, 1, [2], "2004-03-01", count=2**31)
    (event,), report = exported(Kind.CALENDAR, [*MEETING, blob(0x4015, repeats)])
    assert "rrule" not in event.contents and "impossible" in report.failures[0].message


def test_deleted_and_changed_occurrences():
    record = [*MEETING, text(0x4208, "Pier"), text(0x1000, "usual"), blob(0x4015, WITH_EXCEPTIONS)]
    (series, moved), report = exported(Kind.CALENDAR, record)
    assert [moment.day for moment in series.getrruleset()] == [1, 15, 22]
    assert (moved.uid.value, moved.recurrence_id.value) == (
        series.uid.value,
        datetime(2004, 3, 15, 9),
    )
    assert (moved.dtstart.value, moved.summary.value) == (datetime(2004, 3, 16, 14), "Móved")
    assert (moved.location.value, moved.description.value, report.unmapped) == ("Pier", "hi", {})


def test_a_repeating_all_day_event_has_dates_throughout():
    repeats = pattern(
        DAILY, 0, 1440, [], "2004-03-01", until="2004-03-03", deleted=["2004-03-02"], times=(0, 1)
    )
    (event,), _ = exported(Kind.CALENDAR, [*MEETING, number(0x4215, 1), blob(0x4015, repeats)])
    assert (event.dtend.value, event.exdate.value) == (date(2004, 3, 2), [date(2004, 3, 2)])
    assert "UNTIL=20040303;" in event.rrule.value + ";"


def test_what_cannot_be_converted_is_a_failure_and_the_rest_is_written():
    records = [[*MEETING, blob(0x4015, WITH_EXCEPTIONS[:40])], [text(0x37, "Lost")], MEETING]
    events, report = exported(Kind.CALENDAR, *records)
    assert len(events) == report.records == 2
    assert [failure.message for failure in report.failures] == [
        "'Survey' is written only once: its recurrence is cut short",
        "'Lost' is left out: it has no start",
    ]


def test_tasks():
    done = [time(0x4104, "4501-01-01"), time(0x410F, "2004-03-02"), number(0x410F, 1)]
    weekly = [time(0x4105, "2004-03-01"), number(0x26, 1), number(0x4503, 1)]
    weekly.append(blob(0x4015, pattern(WEEKLY, 1, 1, [0b10], "2004-03-01", until="2004-03-08")))
    (first, second), report = exported(Kind.TASKS, done, weekly)
    assert (first.status.value, first.completed.value.day) == ("COMPLETED", 2)
    assert "dtstart" not in first.contents
    assert (second.due.value, second.priority.value) == (datetime(2004, 3, 1, 23, 59), "1")
    assert [moment.day for moment in second.getrruleset()] == [1, 8]
    assert report.unmapped == {"reminder (0x4503)": 1}


@pytest.mark.parametrize("due_day", [1, 2])
def test_a_task_is_due_later_than_it_starts(due_day):
    record = [time(0x4104, "2004-03-01"), time(0x4105, f"2004-03-0{due_day}")]
    (task,), _ = exported(Kind.TASKS, record)
    assert task.dtstart.value < task.due.value
    assert (task.dtstart.value.day, task.due.value.day) == (1, due_day)


@pytest.mark.parametrize(
    ("stored", "day", "doubt"),
    [("09:30", 1, ""), ("10:00", 1, "UTC+14"), ("10:15", 2, ""), ("11:00", 2, "UTC-11")],
)
def test_a_midnight_near_the_date_line(stored, day, doubt):
    (task,), report = exported(Kind.TASKS, [time(0x4105, f"2004-03-01 {stored}")])
    assert task.due.value == date(2004, 3, day)
    assert [note.split()[-1] for note in report.notes] == doubt.split()


def test_the_user_is_told_what_only_they_can_check():
    known = KnownUids()

    def notes(*subjects):
        records = ([text(0x37, subject), *MEETING[1:]] for subject in subjects)
        return convert(Kind.CALENDAR, database("", *records), known)[1].notes

    for subjects in (["Survey"], ["Survey", "Lunch"], ["Survey"]):
        [hour] = notes(*subjects)
        assert hour.startswith("'Survey' is written with 2004-03-01 08:00 UTC; check that hour")
    assert "no earlier export had 1 appointment, such as 'Dinner'" in notes("Survey", "Dinner")[1]


def test_uids_outlast_edits_and_restores_and_are_never_shared():
    known = KnownUids()

    def uids(*contacts):
        records = [
            Record(oid, (text(0x3A16, name), text(0x3A08, tel))) for oid, name, tel in contacts
        ]
        data, _ = convert(Kind.CONTACTS, Database("", records=tuple(records)), known)
        return re.findall(r"UID:(\S+)", data.decode())

    first = uids((1, "Acme", "1"), (2, "Acme", "2"), (3, "Depot", ""), (4, "Depot", ""))
    assert len(set(first)) == 4
    restored_with_ids_reused = (
        (2, "Acme", "1"),
        (1, "Acme", "2"),
        (5, "Depot", ""),
        (6, "Depot", ""),
    )
    assert sorted(uids(*restored_with_ids_reused)[2:]) == sorted(first[2:])
    assert uids(*restored_with_ids_reused)[:2] == first[:2]
    one_new_number = (2, "Acme", "9"), (1, "Acme", "2")
    assert uids(*one_new_number) == first[:2]
    for on_another_handheld in ((1, "Other", "7"), (1, "Colleague", "1"), (1, "Acme", "8")):
        assert uids(on_another_handheld)[0] not in first


@pytest.mark.parametrize(
    ("values", "page"),
    [
        ({"DefaultLCID": 0x422}, "cp1251"),
        ({"defaultlcid": 0x10404}, "cp950"),
        ({"DefaultLCID": 0x409, "DefaultACP": 1251}, "cp1251"),
        ({"DefaultLCID": 0x409, "DefaultACP": 7}, None),
        ({"DefaultLCID": 0x439}, None),
        ({"DefaultLCID": "419"}, None),
        ({}, None),
    ],
)
def test_the_code_page_is_the_locale_s_unless_it_is_overridden(values, page):
    assert code_page_of({name: RegistryValue.of(value) for name, value in values.items()}) == page


async def test_notes_and_uids_are_right_after_a_restore(dock, syncctl, tmp_path):
    unit, file, vault = await dock("legacy"), tmp_path / "contacts.vcf", tmp_path / "vault"
    record = [text(0x3A16, "Acme"), blob(0x17, "Склад".encode("cp1251"))]
    unit.machine.databases.add(database("Contacts Database", record))
    refused = await syncctl("export", "contacts", file, check=False)
    assert (refused.code, "'Acme'" in refused.err, file.exists()) == (2, True, False)
    first = (await syncctl("export", "contacts", "-", "--encoding", "1251")).out
    assert "NOTE:Склад" in first
    unit.registry.set(r"HKLM\nls", "DefaultLCID", 4, (0x419).to_bytes(4, "little"))
    await syncctl("backup", vault)
    await unit.cold_boot()
    unit.machine.databases.add(database("Takes the old ids", [], []))
    await syncctl("restore", vault, "--yes")
    unit.registry.set(r"HKLM\nls", "DefaultLCID", 4, (0x419).to_bytes(4, "little"))
    assert (await syncctl("export", "contacts", "-")).out == first
    assert (await syncctl("export", "contacts", "-", "--from", vault)).out == first


async def test_the_command_reads_a_handheld_and_then_its_snapshot(dock, syncctl, tmp_path):
    unit, file = await dock("legacy"), tmp_path / "contacts.vcf"
    unit.machine.databases.add(database("Contacts Database", [text(0x3A16, "Acme"), text(9, "?")]))
    result = await syncctl("export", "contacts", file)
    assert "Exported 1 contact" in result.out and "(0x0009), in 1 contact" in result.err
    await syncctl("backup", tmp_path / "vault")
    await unit.cold_boot()
    refused = await syncctl("export", "contacts", file, check=False)
    assert (refused.code, "--from" in refused.err) == (1, True)
    assert "FN:Acme" in file.read_text()
    again = await syncctl("export", "contacts", "-", "--from", tmp_path / "vault")
    assert again.out.split() == file.read_text().split()


async def test_records_that_the_newest_snapshot_lacks_are_traced_to_an_older_one(
    dock, syncctl, tmp_path
):
    unit, vault = await dock("legacy"), tmp_path / "vault"
    unit.machine.databases.add(database("Tasks Database", [text(0x37, "Order labels")]))
    older = json.loads((await syncctl("backup", vault, "--json")).out)["snapshot"]
    await syncctl("backup", vault, "--no-databases")
    for command in (
        ["export", "tasks", "-", "--from", vault],
        ["restore", vault, "db:Tasks Database"],
    ):
        refused = await syncctl(*command, check=False)
        assert f"The newest that has it is {older}" in refused.err
