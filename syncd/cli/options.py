"""Options that several commands share."""

from typing import Annotated

import typer

from syncd.models import Kind

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        "-d",
        envvar="SYNCCTL_DEVICE",
        metavar="DEVICE",
        help="A path, dev0, 0, id, model, or (part of a) name. Optional if there is only one.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV, and nothing else.")]
KindOption = Annotated[
    Kind | None, typer.Option("--kind", case_sensitive=False, help="Only devices of this kind.")
]
DeviceArgument = Annotated[
    str | None,
    typer.Argument(
        envvar="SYNCCTL_DEVICE", help="A path, dev0, 0, id, model, or (part of a) name."
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="The code page of a file that is not Unicode: 1250 Central European, 1251 Cyrillic, "
        "932 Japanese, 936 Chinese…",
    ),
]
CheckOnlyOption = Annotated[
    bool, typer.Option("--dry-run", "-n", help="Only check the file; no handheld is needed.")
]
ContinueOption = Annotated[
    bool,
    typer.Option("--continue", help="Keep what an interrupted run had copied of large files."),
]
