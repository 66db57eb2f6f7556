async def set_up(reader):
    # Building the package takes minutes, so only its target is checked.
    reader.program("make", 'exec sudo make "$@"')


def check(reader, output):
    for copy in ("documents/todo.txt", "backups/mine/*/files/My Documents/todo.txt"):
        [found] = reader.folder.glob(copy)
        assert found.read_text() == "Check the north fence\n"
