async def set_up(reader):
    scans = '-d Simulated_WM6 "/My Documents/Scans"'
    await reader.shell(f"mkdir day; echo 4006381 >day/scan.txt; syncctl push day {scans}")
    # There is no user manager here, so the unit's job is checked where the unit would look for it.
    reader.program("systemctl", 'syncctl batch --check ~/.config/syncd/jobs/"${4#*@}".toml')


def check(reader, output):
    home = reader.folder.parent
    [scan] = home.glob("scans/Simulated_WM6-*/scan.txt")
    assert scan.read_text() == "4006381\n"
    assert len(list(home.glob("backups/*/*/manifest.json"))) == 2
