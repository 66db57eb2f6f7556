"""usage: licences.py ROOT

Prints the end of the package's copyright file: each library under ROOT, its licence, and the files
with its notices. Fails on a library that has none, or whose terms nobody has read.
"""

import json
import re
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution
from pathlib import Path

# Licences that ask only for their notices to be passed on: SPDX names, then older spellings.
PERMISSIVE = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "CC0-1.0", "ISC", "MIT", "PSF-2.0"),
    *("Apache-2.0 WITH LLVM-exception", "Unicode-3.0", "Unicode-DFS-2016", "Unlicense", "Zlib"),
    *("Apache Software License", "BSD License", "ISC License", "MIT License"),
}
# debian/copyright says how the package meets the conditions of these.
COPYLEFT = {"cabarchive": "LGPL-2.1-or-later", "pathspec": "MPL-2.0"}
BUNDLED_BINARIES = ("libOpenCL-", "libscipy_openblas")
# These wheels have no licence file. Their notices are in the file named here.
NOTICES_ELSEWHERE = {"nvidia-ml-py": "pynvml.py", "siphash24": "siphash24-*.dist-info/METADATA"}

NOTICE = re.compile(r"LICEN[CS]E|COPYING|NOTICE", re.IGNORECASE)
CLASSIFIER = "License :: OSI Approved :: "


def declared_licence(library: Distribution) -> str:
    classified = [
        re.sub(r" \(\w+\)$", "", each.removeprefix(CLASSIFIER))
        for each in library.metadata.get_all("Classifier", [])
        if each.startswith(CLASSIFIER)
    ]
    fields = library.metadata.json
    return fields.get("license_expression") or " AND ".join(classified) or fields.get("license", "")


def is_permissive(expression: str) -> bool:
    def judge_group(group: re.Match[str]) -> str:
        return "MIT" if is_permissive(group[1]) else "other"

    while (simpler := re.sub(r"\(([^()]*)\)", judge_group, expression)) != expression:
        expression = simpler
    return any(set(choice.split(" AND ")) <= PERMISSIVE for choice in expression.split(" OR "))


def checked(name: str, licence: str) -> str:
    if not is_permissive(licence):
        sys.exit(f"{name} is under {licence!r}. Read its terms, and add it to {__file__}.")
    return licence


def describe(info: Path) -> Iterator[str]:
    library = Distribution.at(info)
    name = library.name
    notices = [file for file in info.rglob("*") if file.is_file() and NOTICE.search(file.name)]
    if name in NOTICES_ELSEWHERE:
        notices += info.parent.glob(NOTICES_ELSEWHERE[name])
    if not notices:
        sys.exit(f"{name} has no licence file. Find its notices, and add it to {__file__}.")
    licence = COPYLEFT.get(name) or checked(name, declared_licence(library))
    yield f"{name} {library.version}: {licence}"
    yield from (f"  {file.relative_to(info.parent)}" for file in sorted(notices))
    for bill in info.glob("sboms/*.cyclonedx.json"):
        for part in json.loads(bill.read_bytes())["components"]:
            terms = " AND ".join(f"({each.get('expression')})" for each in part.get("licenses", []))
            checked(f"{part['name']}, in {name},", terms)
            authors = f", by {part['author']}" if "author" in part else ""
            yield f"  compiled in: {part['name']} {part['version']} {terms}{authors}"


def list_libraries(libraries: Path) -> Iterator[str]:
    for binary in libraries.rglob("*.libs/*"):
        if not binary.is_symlink() and not binary.name.startswith(BUNDLED_BINARIES):
            sys.exit(f"A wheel bundles {binary.name}. Read its terms, and add it to {__file__}.")
    for info in sorted(libraries.glob("*.dist-info")):
        yield from describe(info)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    (folder,) = root.glob("usr/lib/syncd/lib/*/site-packages")
    print(f"\nThe libraries in /{folder.relative_to(root)}, and their notices there:\n")
    print(*list_libraries(folder), sep="\n")
