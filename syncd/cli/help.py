"""A command's help, for both `--help` and the manual pages, so that the two cannot differ.

typer's own layout prints Python's types and puts the examples before the options.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

# A term, such as an option or a subcommand, and what it means.
Definition = tuple[str, str]

_EXAMPLES = re.compile(r"^Examples?:\s*", re.MULTILINE)


@dataclass(frozen=True)
class Help:
    usage: str
    paragraphs: list[str]
    """An indented paragraph keeps its line breaks."""
    sections: dict[str, list[Definition]]
    examples: list[str]


def describe(context: Any) -> Help:
    """The examples are the lines that follow `Example:` or `Examples:` in the docstring."""
    text, *examples = _EXAMPLES.split(inspect.cleandoc(context.command.help or ""), maxsplit=1)
    sections: dict[str, list[Definition]] = {"Arguments": []}
    for heading, name, line in _summaries(context):
        sections.setdefault(heading, []).append((name, line))
    sections["Options"] = []
    for parameter in context.command.get_params(context):
        if not parameter.hidden:
            heading = "Options" if _is_option(parameter) else "Arguments"
            definitions = sections.setdefault(parameter.rich_help_panel or heading, [])
            definitions.append((_term(parameter), _meaning(parameter)))
    return Help(
        usage=usage(context),
        paragraphs=text.strip().split("\n\n"),
        sections={heading: rows for heading, rows in sections.items() if rows},
        examples=[line.strip() for line in "".join(examples).splitlines() if line.strip()],
    )


def write_help(described: Help, formatter: Any) -> None:
    if described.usage:
        formatter.write(f"Usage: {described.usage}\n")
    for paragraph in described.paragraphs:
        formatter.write_paragraph()
        if paragraph.startswith(" "):
            formatter.write(f"{paragraph}\n")
        else:
            formatter.write_text(paragraph)
    for heading, definitions in described.sections.items():
        with formatter.section(heading):
            formatter.write_dl(definitions, col_max=26)
    if described.examples:
        with formatter.section("Examples" if len(described.examples) > 1 else "Example"):
            formatter.write("".join(f"  {example}\n" for example in described.examples))


def subcommands(context: Any) -> Iterator[Any]:
    """A context for each visible command of a group."""
    group = context.command
    for name in group.list_commands(context) if hasattr(group, "list_commands") else ():
        command = group.get_command(context, name)
        if not command.hidden:
            yield command.context_class(command, info_name=name, parent=context)


def summary(context: Any) -> str:
    """The first sentence of the command's help."""
    return str(context.command.get_short_help_str(limit=200))


def usage(context: Any) -> str:
    pieces = " ".join(context.command.collect_usage_pieces(context)).upper()
    return f"{context.command_path} {re.sub('[{}]', '', pieces)}"


def _summaries(context: Any) -> Iterable[tuple[str, str, str]]:
    """Each subcommand's heading, name and line. A program knows them without importing any."""
    if context.parent is None:
        return list(context.command.list_summaries())
    return [("Commands", inner.info_name, summary(inner)) for inner in subcommands(context)]


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _term(parameter: Any) -> str:
    choices = [getattr(each, "value", each) for each in parameter.type_descriptor.choices or ()]
    value = parameter.metavar or "|".join(map(str, choices)) or parameter.name.upper()
    if not _is_option(parameter):
        return str(value)
    flags = ", ".join(sorted([*parameter.opts, *parameter.secondary_opts], key=len))
    return flags if parameter.is_flag or parameter.count else f"{flags} {value}"


def _meaning(parameter: Any) -> str:
    default = getattr(parameter.default, "value", parameter.default)
    if isinstance(parameter.show_default, str):
        default = parameter.show_default
    sentences = [parameter.help or ""]
    if parameter.show_default and type(default) in (str, int, float) and default != "":
        sentences.append(f"Default: {str(default).removesuffix('.0')}.")
    if parameter.envvar:
        sentences.append(f"Also read from ${parameter.envvar}.")
    return " ".join(sentences).strip()
