"""The manual pages, made from each command's help and from the models of the users' files.

A command's module may have a function `reference`, which gives `Additions`. That is how a tool
adds to the manual without the heart knowing of it.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from syncd import __version__
from syncd.cli import syncctl, syncd
from syncd.cli.help import Definition, Help, describe, subcommands, summary, write_help
from syncd.cli.output import format_fields, print_lines
from syncd.config import Config
from syncd.errors import InvalidInput
from syncd.simulator.accelerators import DescriptionFile
from syncd.system.installed_files import MANUALS, Files

# By the name of a page: more sections for a command's page, or the model of a file.
Additions = Mapping[str, Mapping[str, Mapping[str, str]] | type[BaseModel]]
Schema = dict[str, Any]
_Sections = Iterator[tuple[str, list[Definition]]]

_EXIT_CODES = {
    "0": "Done.",
    "1": "Failed, or done in part.",
    "2": "Wrong usage or input file.",
    "3": "The bus or the daemon cannot be reached.",
    "4": "No such device, or several match.",
    "5": "A password is needed or wrong, or the caller is not permitted.",
    "6": "Reserved by someone else, or timed out.",
    "7": "The device was lost midway.",
    "124": "`syncctl run` ended its command at the --time-limit.",
    "126": "The command to run cannot be started.",
    "127": "The command to run is not found.",
    "128 + N": "Ended by signal N: 130 for Ctrl-C, and 141 for a closed pipe.",
    "any": "`syncctl run`, `syncctl trace` and `syncd demo` pass on their command's code.",
}
_COMMON_VARIABLES = {
    "SYNCCTL_BUS": "The default for --bus.",
    "DBUS_SYSTEM_BUS_ADDRESS": "Where the system bus is.",
    "SYNCD_DEBUG": "Set it to 1 to see the traceback of an internal error.",
    "SYNCD_ENCODING": "The code page of text files that name none, such as 1251 or cp932.",
}
_CLIENT_VARIABLES = {
    "SYNCCTL_DEVICE": "The default for -d. syncctl-run(1) lists the variables that `run` sets.",
    "SYNCCTL_DAEMON_TIMEOUT": "The default for --daemon-timeout.",
    "XDG_STATE_HOME": "Records of syncs and jobs are in syncd/ there. Default: ~/.local/state.",
    "XDG_CACHE_HOME": "What can be made again is in syncd/ there. Default: ~/.cache.",
}
_DAEMON_VARIABLES = {
    "RUNTIME_DIRECTORY": "For its sockets. By default, a temporary folder.",
    "STATE_DIRECTORY": "For holds, drains and the history. By default, in the runtime folder.",
    "CACHE_DIRECTORY": "Where drivers may write while they are probed.",
}
_OWN_ADDITIONS: Additions = {
    "syncctl": {"Exit status": _EXIT_CODES, "Environment": _CLIENT_VARIABLES | _COMMON_VARIABLES},
    "syncd": {"Exit status": _EXIT_CODES, "Environment": _DAEMON_VARIABLES | _COMMON_VARIABLES},
    "syncd.toml": Config,
    "syncd-accelerators": DescriptionFile,
}
# pydantic writes "le" for a maximum that follows a validator.
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "over", "maximum": "up to", "le": "up to"}


@dataclass
class Page:
    section: int
    summary: str
    # The page's own help, and then that of each subcommand.
    parts: list[Help]
    see_also: list[str] = field(default_factory=list)


def manual(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="PAGE", help="Left out, the pages are listed.")
    ] = None,
) -> None:
    """Print a manual page, as `man` does once syncd is installed.

    Examples:
    syncctl manual syncd.toml
    syncctl manual syncctl-doctor
    """
    pages, formatter = all_pages(), context.make_formatter()
    if name is None:
        print_lines(format_fields((key, page.summary) for key, page in pages.items()))
    elif page := pages.get(name) or pages.get(f"syncctl-{name}"):
        for part in page.parts:
            formatter.write_paragraph()
            write_help(part, formatter)
        print(formatter.getvalue(), end="")
    else:
        raise InvalidInput(f"there is no page {name!r}", "`syncctl manual` lists them.")


def manual_files() -> Files:
    return {
        MANUALS / f"man{page.section}/{name}.{page.section}": "".join(
            f"{line}\n" for line in _roff(name, page)
        ).encode("ascii")
        for name, page in all_pages().items()
    }


def all_pages() -> dict[str, Page]:
    pages, additions = {}, dict(_OWN_ADDITIONS)
    for name, section, app in (("syncctl", 1, syncctl.app), ("syncd", 8, syncd.app)):
        program: Any = typer.main.get_command(app)
        top = program.context_class(program, info_name=name, **program.context_settings)
        pages[name] = Page(section, summary(top), [describe(top)])
        for context in subcommands(top):
            parts = [describe(each) for each in (context, *subcommands(context))]
            page = Page(section, summary(context), parts, [f"{name}({section})"])
            pages[f"{name}-{context.info_name}"] = page
            if callback := context.command.callback:
                additions |= getattr(sys.modules[callback.__module__], "reference", dict)()
    for name, addition in additions.items():
        if isinstance(addition, type):
            pages[name] = _file_page(addition.model_json_schema())
        else:
            tables = {heading: list(rows.items()) for heading, rows in addition.items()}
            pages[name].parts[0].sections.update(tables)
    for name in ("syncctl", "syncd"):
        pages[name].see_also = [
            f"{other}({page.section})"
            for other, page in pages.items()
            if other != name and (other.startswith(name) or page.section == 5 or "-" not in other)
        ]
    return pages


def _file_page(schema: Schema) -> Page:
    first, *paragraphs = schema["description"].split("\n\n")
    sections = dict(_tables(schema, "Keys", "", schema["$defs"]))
    return Page(5, first, [Help("", [first, *paragraphs], sections, [])], ["syncctl(1), syncd(8)"])


def _tables(table: Schema, heading: str, prefix: str, models: Schema) -> _Sections:
    """The keys of a TOML table, and then those of each table in it."""
    keys, required = table["properties"], table.get("required", ())
    yield heading, [(key, _meaning(key, keys[key], key in required, models)) for key in keys]
    for key, value in keys.items():
        entry = _choices(value, models)[0].get("items")
        name = f"[[{prefix}{key}]]" if entry else f"[{prefix}{key}]"
        kinds = _choices(entry or value, models)
        if entry and "discriminator" in entry:
            yield from _kinds(kinds, name, entry["discriminator"]["propertyName"], models)
        elif "properties" in kinds[0]:
            yield from _tables(kinds[0], name, f"{prefix}{key}.", models)


def _kinds(kinds: list[Schema], name: str, tag: str, models: Schema) -> _Sections:
    """The keys that every kind of a table has, and then each kind's own."""
    first, *others = (kind["properties"] for kind in kinds)
    shared = {key: first[key] for key in first if all(key in keys for keys in others)}
    del shared[tag]
    yield from _tables({"properties": shared}, f"Every {name}", "", models)
    for kind in kinds:
        own = {key: value for key, value in kind["properties"].items() if key not in shared}
        heading = f'{name} with {tag} = "{own[tag]["const"]}"'
        yield from _tables(kind | {"properties": own}, heading, "", models)


def _choices(value: Schema, models: Schema) -> list[Schema]:
    """What a value may be. TOML has no null."""
    if "$ref" in value:
        return [models[value["$ref"].rpartition("/")[2]]]
    if options := value.get("anyOf") or value.get("oneOf"):
        return [choice for option in options for choice in _choices(option, models)]
    return [] if value.get("type") == "null" else [value]


def _meaning(key: str, value: Schema, required: bool, models: Schema) -> str:
    text = "Of the file's format." if key == "version" else value["description"]
    if "const" in value:
        return str(text)
    default = "" if value.get("default") is None else f"; default {json.dumps(value['default'])}"
    return f"{text} ({_type(value, models)}{'; required' if required else default})"


def _type(value: Schema, models: Schema) -> str:
    names: list[str] = []
    for choice in _choices(value, models):
        if "enum" in choice:
            names += map(json.dumps, choice["enum"])
        elif "items" in choice:
            names.append(f"array of {_type(choice['items'], models)}s")
        else:
            name = choice.get("format") or choice["type"].replace("object", "table")
            bounds = [f"{words} {choice[key]:,}" for key, words in _BOUNDS.items() if key in choice]
            names.append(" ".join([name, *bounds]))
    return " or ".join(dict.fromkeys(names))


def _roff(name: str, page: Page) -> Iterator[str]:
    own, *inner = page.parts
    yield from (f'.TH "{name.upper()}" {page.section} "" "syncd {__version__}"', ".nh", ".ad l")
    yield from (".SH NAME", _escape(f"{name} - {page.summary}"))
    if own.usage:
        yield from (".SH SYNOPSIS", _escape(own.usage))
    yield from (".SH DESCRIPTION", *_body(own, ".SH"))
    for part in inner:
        yield from (f".SH {_escape(part.usage)}", *_body(part, ".SS"))
    yield from ('.SH "SEE ALSO"', _escape(", ".join(page.see_also)))


def _body(part: Help, heading_macro: str) -> Iterator[str]:
    for number, paragraph in enumerate(part.paragraphs):
        lines = [_escape(line) for line in paragraph.splitlines()]
        yield from [".PP"] if number else []
        yield from [".nf", *lines, ".fi"] if paragraph.startswith(" ") else lines
    for heading, definitions in part.sections.items():
        # A table's name is spelt as it is in the file.
        yield f"{heading_macro} {_escape(heading if '[' in heading else heading.upper())}"
        for term, meaning in definitions:
            yield from (".TP", rf"\fB{_escape(term)}\fR", _escape(" ".join(meaning.split())))
    if part.examples:
        yield from (f"{heading_macro} EXAMPLES", ".nf", *map(_escape, part.examples), ".fi")


def _escape(line: str) -> str:
    line = line.replace("\\", r"\e").replace("-", r"\-")
    line = line.replace("`", r"\(ga").replace("'", r"\(aq").replace('"', r"\(dq")
    return r"\&" + re.sub(r"[^ -~]", lambda found: rf"\[u{ord(found[0]):04X}]", line)
