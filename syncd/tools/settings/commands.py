"""`syncctl reg` and `syncctl provision`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import open_handheld
from syncd.cli.options import CheckOnlyOption, DeviceOption, EncodingOption, JsonOption
from syncd.cli.output import (
    confirm,
    finish,
    is_interactive,
    note,
    print_json,
    print_line,
    print_result,
    print_table,
)
from syncd.errors import InvalidInput
from syncd.handheld.registry import FLUSH_ADVICE, apply_document
from syncd.handheld.report import Failure
from syncd.util.text import count_of
from syncd.wince.reg_files import Section, format_reg, read_reg_file
from syncd.wince.registry_values import KeyPath, RegistryKey, RegistryValue, Root
from syncd.wince.setup_files import read_provisioning_file

_DEFAULT = "@"
_KEY_HELP = "Such as HKLM/Software/App, or 'HKLM\\Software\\App'."
_NAME_HELP = "The value's name; @ is the key's default value."

KeyArgument = Annotated[str, typer.Argument(metavar="KEY", help=_KEY_HELP)]
OptionalKey = Annotated[
    str | None, typer.Argument(metavar="KEY", help=f"{_KEY_HELP} Left out, every root.")
]
OptionalName = Annotated[str | None, typer.Argument(metavar="NAME", help=_NAME_HELP)]
Recursive = Annotated[bool, typer.Option("--recursive", "-r", "-R", help="Subkeys too.")]

app = typer.Typer(
    help="Read and change a handheld's registry.\n\nExample: syncctl reg list HKLM/Software",
)


@app.command("list")
async def list_key(
    key: OptionalKey = None,
    recursive: Recursive = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a key's subkeys and values.

    Example: syncctl reg list HKLM/Software/Acme -r
    """
    path = _key_or_all(key)
    failures: list[Failure] = []
    async with open_handheld(device) as handheld:
        if recursive:
            keys = await handheld.registry.read_tree(path, failures)
        elif path:
            keys = [await handheld.registry.read(path)]
        else:
            keys = [RegistryKey(KeyPath(root)) for root in Root]
    if as_json:
        objects = [_key_object(found) for found in keys]
        print_json(objects[0] if path and not recursive else objects)
    elif path and not recursive:
        subkeys = [(f"{name}\\", "key", "") for name in sorted(keys[0].subkeys, key=str.lower)]
        print_table(("NAME", "TYPE", "VALUE"), [*subkeys, *_value_rows(keys[0])])
    else:
        for found in keys:
            print_line(found.path)
            print_table(None, [("", *row) for row in _value_rows(found)])
    finish(failures)


@app.command()
async def get(
    key: KeyArgument,
    name: OptionalName = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a value: text as it is, a number in decimal, a list by lines, bytes in hexadecimal.

    Example: syncctl reg get HKLM/Ident Name
    """
    path, name = KeyPath.parse(key), _stored_name(name)
    async with open_handheld(device) as handheld:
        value = await handheld.registry.get(path, name)
    parts = value.content if isinstance(value.content, list) else [value.content]
    lines = (part.hex(",") if isinstance(part, bytes) else part for part in parts)
    print_result({"key": str(path)} | _value_object(name, value), lines, as_json)


@app.command("set")
async def set_value(
    key: KeyArgument,
    name: OptionalName = None,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="VALUE", help="Text, 42 or 0x2a, several texts, or 01,ab,ff."),
    ] = None,
    type: Annotated[
        str | None,
        typer.Option(
            "--type",
            "-t",
            metavar="TYPE",
            help="sz, expand_sz, mui_sz, multi_sz, dword, dword_big_endian, qword, binary, none,"
            " or a number. Left out, a value keeps its type, and a new one is sz.",
        ),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Set a value, creating its key if need be. With no NAME, only create the key.

    Example: syncctl reg set HKLM/Software/Acme Port 4 --type dword
    """
    path = KeyPath.parse(key)
    if name is None and type is not None:
        raise InvalidInput("--type needs a NAME")
    if name is not None and type is None and not words:
        raise InvalidInput(f"{name} needs a VALUE", "Give '' for empty text.")
    async with open_handheld(device) as handheld:
        if name is None:
            await handheld.registry.create(path)
        else:
            name = _stored_name(name)
            old = None if type else await handheld.registry.find(path, name)
            value = RegistryValue.from_words(words or [], type or (old.type if old else "sz"))
            await handheld.registry.set(path, name, value)
    note(FLUSH_ADVICE)


@app.command()
async def delete(
    key: KeyArgument,
    name: OptionalName = None,
    recursive: Recursive = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Do not ask. Only -r on a terminal asks.")
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Delete a value; with no NAME, delete the key.

    Example: syncctl reg delete HKLM/Software/Acme -r
    """
    path = KeyPath.parse(key)
    async with open_handheld(device) as handheld:
        if name is None:
            if recursive and path.parts and not force and is_interactive():
                keys = await handheld.registry.read_tree(path, failures=[])
                values = count_of(sum(len(each.values) for each in keys), "value")
                confirm(f"Delete {path}, with {count_of(len(keys) - 1, 'subkey')} and {values}?")
            await handheld.registry.delete_key(path, recursive=recursive)
        else:
            await handheld.registry.delete_value(path, _stored_name(name))
    note(FLUSH_ADVICE)


@app.command()
async def export(
    key: OptionalKey = None,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Saved as regedit does. Left out, UTF-8 on stdout."),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Write a key and all below it as a .reg file. The KEY / is the whole registry.

    Example: syncctl reg export HKLM/Software/Acme acme.reg
    """
    path = _key_or_all(key)
    failures: list[Failure] = []
    async with open_handheld(device) as handheld:
        if file and str(file) != "-":
            failures = await handheld.registry.export_file(path, file)
        else:
            # The text holds no controls, and must not pass through the locale's encoding.
            text = format_reg(await handheld.registry.read_tree(path, failures))
            sys.stdout.buffer.write(text.encode())
    finish(failures)


@app.command("import")
async def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .reg file, or - for stdin.")],
    encoding: EncodingOption = None,
    dry_run: CheckOnlyOption = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply a .reg file. If any line of it is wrong, nothing is changed.

    Example: syncctl reg import scanner.reg
    """
    source = Path("/dev/stdin") if str(file) == "-" else file
    sections = read_reg_file(source, encoding)
    failures: list[Failure] = []
    if not dry_run:
        async with open_handheld(device) as handheld:
            failures = await handheld.registry.apply(sections)
    counts = _count_changes(sections)
    held = ", ".join(count_of(count, noun) for noun, count in counts.items())
    outcome = f"{len(failures):,} refused" if failures else "checked" if dry_run else "imported"
    result = {f"{noun}s": count for noun, count in counts.items()} | {"failures": failures}
    print_result(result, [f"{file}: {held}; {outcome}"], as_json)
    if sections and not dry_run:
        note(FLUSH_ADVICE)
    finish(failures)


def _count_changes(sections: list[Section]) -> dict[str, int]:
    deleted_keys = sum(section.delete for section in sections)
    values = [change.value for section in sections for change in section.assignments]
    return {
        "key": len(sections) - deleted_keys,
        "value": len(values) - values.count(None),
        "deletion": deleted_keys + values.count(None),
    }


def _key_or_all(key: str | None) -> KeyPath | None:
    return KeyPath.parse(key) if key and key.strip("/\\") else None


def _stored_name(name: str | None) -> str:
    return "" if name is None or name == _DEFAULT else name


def _value_rows(key: RegistryKey) -> Iterator[tuple[str, str, str]]:
    for name in sorted(key.values, key=str.lower):
        yield name or _DEFAULT, key.values[name].type_name, _in_one_line(key.values[name])


def _in_one_line(value: RegistryValue) -> str:
    content = value.content
    if isinstance(content, int):
        return f"{content} ({content:#x})"
    if isinstance(content, list):
        return ", ".join(f'"{text}"' for text in content)
    return content.hex(",") if isinstance(content, bytes) else content


def _key_object(key: RegistryKey) -> dict[str, object]:
    values = [_value_object(name, value) for name, value in key.values.items()]
    return {"key": str(key.path), "subkeys": key.subkeys, "values": values}


def _value_object(name: str, value: RegistryValue) -> dict[str, object]:
    content = value.content
    return {
        "name": name,
        "type": value.type_name,
        "value": content.hex() if isinstance(content, bytes) else content,
        "data_hex": value.data.hex(),
    }


async def provision(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Provisioning XML or a .cpf file; - for stdin.")
    ],
    encoding: EncodingOption = None,
    dry_run: CheckOnlyOption = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply a provisioning document, and print the handheld's reply.

    Example: syncctl provision wifi.xml
    """
    document = read_provisioning_file(Path("/dev/stdin") if str(file) == "-" else file, encoding)
    reply = None
    if not dry_run:
        async with open_handheld(device) as handheld:
            reply = await apply_document(handheld.session, document, f"cannot apply {file}")
    print_result({"file": file, "reply": reply}, (reply or "").expandtabs(2).splitlines(), as_json)
    if not as_json:
        note(f"{file}: {'checked' if dry_run else 'applied'}")
    if not dry_run:
        note(FLUSH_ADVICE)
