async def set_up(reader):
    reader.before("syncctl backup backups/scanner", "syncctl push survey/day1.csv '/My Documents'")
    reader.before(
        "syncctl restore backups/scanner --dry-run", "syncctl rm '/My Documents/day1.csv'"
    )


def check(reader, output):
    assert "Restored 1 file" in output
    assert (reader.folder / "survey/day1.csv").read_text() == "51.5,-0.1\n"
    for folder in ("archive", "inbox"):
        assert (reader.folder / folder / "notes.txt").read_text() == "Windy\n"
    assert (reader.folder / "calendar.ics").read_text().count("BEGIN:VEVENT") >= 2
