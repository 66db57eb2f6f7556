"""Reading and changing a synced folder directly, as its user does."""

import os
import re
import shutil
from pathlib import PurePosixPath

from tests.tools.sync.pair import tree

# Each makes a name that this machine can hold and a handheld cannot.
UNHOLDABLE = {"with a colon": "route 08:15 {}", "too deep": "deep" + "p" * 240 + "{}/below"}

_PERMANENT = re.compile(r"\.syncd-(marker|folder|runs|trash|deleted-[0-9a-f]{32})$")
_UNFINISHED = re.compile(r"\.syncd-[0-9a-f]+(\.part)?")


def is_unholdable(path):
    return any(name.startswith(("route ", "deep")) for name in path.split("/"))


def texts_under(path):
    """Includes files that have a temporary name, but not the trash or unfinished copies."""
    files = [path] if path.is_file() else path.rglob("*")
    return {
        file.read_text(errors="replace")
        for file in files
        if file.is_file() and not any(map(_is_not_a_users, file.parts))
    }


def _is_not_a_users(name):
    return bool(_PERMANENT.search(name) or _UNFINISHED.fullmatch(name))


def visible_texts(folder):
    return set(tree(folder).values()) - {None}


def trashed_texts(folder):
    return {file.read_text() for file in folder.glob(".syncd-trash/*/*/**/*") if file.is_file()}


def leftovers(folder):
    return [path for path in folder.rglob(".syncd*") if not any(map(_PERMANENT.match, path.parts))]


def parents_of(name):
    return list(PurePosixPath(name).parents)[:-1]


def pick(folder, name):
    """A path as it is, or for a number one of the visible paths in the folder."""
    if isinstance(name, str):
        return name
    paths = sorted({str(each) for path in tree(folder) for each in (path, *parents_of(path))})
    return paths[name % len(paths)] if paths else "a"


def is_taken(folder, name):
    """Whether something is at this path, or a file is where one of its folders would be."""
    return (folder / name).exists() or any((folder / up).is_file() for up in parents_of(name))


def copy_of(folder):
    """Everything in the folder, markers included, as a backup program would keep it."""
    return {
        path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns)
        if path.is_file()
        else None
        for path in sorted(folder.rglob("*"))
    }


def replace_with(folder, copy):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, file in copy.items():
        if file is None:
            (folder / name).mkdir()
        else:
            data, mtime = file
            (folder / name).write_bytes(data)
            os.utime(folder / name, ns=(mtime, mtime))
