"""Steps that remove, start and wait for programs, and change a handheld's settings."""

import asyncio
import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, StrictInt, model_validator

from syncd.errors import InvalidInput, TimedOut
from syncd.handheld import names
from syncd.handheld.device import Handheld
from syncd.handheld.listing import Entry
from syncd.handheld.registry import FLUSH_ADVICE, apply_document
from syncd.tools.batch.fields import (
    Encoding,
    Seconds,
    Text,
    Texts,
    Timeout,
    Verbatim,
    keyword,
    without_controls,
)
from syncd.tools.batch.file_steps import existing
from syncd.tools.batch.steps import Context, Differences, FileStep, Step, raise_for
from syncd.tools.batch.templates import Escape, Values, as_file_name, as_key_name, as_xml
from syncd.tools.batch.written import listing_of
from syncd.util.text import count_of
from syncd.wince.reg_files import Assignment, BadLine, Section, read_reg_file
from syncd.wince.registry_values import KeyPath, RegistryValue, check_name
from syncd.wince.setup_files import read_provisioning_file

_POLL_SECONDS = 0.25

_ValueText = Annotated[Verbatim, BeforeValidator(without_controls)]


class Uninstall(Step):
    confirms = True
    template_keys: ClassVar[Mapping[str, Escape]] = {"name": str}

    action: Literal["uninstall"] = Field(description="Remove a program, if it is installed.")
    name: Text = Field(description="As `syncctl app list` shows it.")
    timeout: Timeout = 300

    @property
    def title(self) -> str:
        return f"uninstall {self.name}"

    def remote_paths(self) -> list[str]:
        # An uninstaller may delete its program's data, wherever that is.
        return [names.ROOT]

    async def decides(self, subject: str, context: Context) -> bool:
        return names.fold(subject) == names.fold(self.name)

    async def perform(self, context: Context) -> str:
        programs = context.handheld.programs
        if not await programs.installed(among=[self.name]):
            return "it was not installed"
        return f"removed {await programs.remove(self.name, timeout=self.timeout)}"


class Launch(Step):
    template_keys: ClassVar[Mapping[str, Escape]] = {"program": as_file_name, "arguments": str}

    action: Literal["launch"] = Field(description="Start a program on the handheld.")
    program: Text = Field(description="A path, or the name of a program in /Windows.")
    arguments: Texts = Field(default_factory=list, description="Passed to the program.")

    @property
    def title(self) -> str:
        return f"launch {self.program}"

    def remote_paths(self) -> list[str]:
        return [names.remote_path(self.program)]

    async def perform(self, context: Context) -> str:
        await context.handheld.programs.launch(self.program, self.arguments)
        return "started"


class Wait(Step):
    """Unless `repeat` is set, it runs whenever the step before it does."""

    recurring = confirms = True
    template_keys: ClassVar[Mapping[str, Escape]] = {"file": as_file_name}

    action: Literal["wait"] = Field(description="Wait for `seconds` or for `file`.")
    seconds: Seconds | None = Field(None, description="How long to wait.")
    file: Text | None = Field(None, description="Until the handheld has it new or changed.")
    timeout: Timeout = 300

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.seconds is None) == (self.file is None):
            raise ValueError("give one of seconds and file")
        return self

    @property
    def title(self) -> str:
        return f"wait for {self.file}" if self.file else f"wait {self.seconds:g} s"

    def is_due_again(self, previous_ran: bool) -> bool:
        return previous_ran if self.repeat is None else self.repeat

    def remote_paths(self) -> list[str]:
        return [names.remote_path(self.file)] if self.file else []

    async def before_job(self, handheld: Handheld) -> list[str] | None:
        """The files that an earlier run left, which do not count."""
        found = await existing(handheld.files, self.file) if self.file else []
        return [_version(entry) for entry in found if not entry.is_folder]

    async def perform(self, context: Context) -> str:
        if self.file is None:
            await asyncio.sleep(self.seconds or 0)
            return "done"
        old = set(context.written.notes.get(context.key, ()))
        deadline = time.monotonic() + self.timeout
        while set(map(_version, await existing(context.handheld.files, self.file))) <= old:
            if time.monotonic() >= deadline:
                subject = f"a new {self.file}" if old else self.file
                raise TimedOut(f"{subject} did not appear within {self.timeout:g} seconds")
            await asyncio.sleep(_POLL_SECONDS)
        return "it is there"


def _version(entry: Entry) -> str:
    return f"{entry.path} {listing_of(entry)}"


class _RegistryStep(Step):
    reminder = FLUSH_ADVICE

    _sections: list[Section] = PrivateAttr()

    async def look(self, context: Context) -> Differences:
        return {text: text for text in await self._differing(context)}

    async def perform(self, context: Context) -> str:
        differing = await self._differing(context)
        # The file may delete a key in order to fill it anew, so at first it is applied whole.
        sections = self._sections if context.afresh else differing.values()
        raise_for(await context.handheld.registry.apply(sections))
        # A value may be a secret, and this goes into logs.
        return f"put right {count_of(len(differing), 'difference')}"

    async def _differing(self, context: Context) -> dict[str, Section]:
        later = [] if context.afresh else context.later
        overriding = [
            s for step in later if isinstance(step, _RegistryStep) for s in step._sections
        ]
        wanted = list(_lasting_changes(self._sections, overriding))[::-1]
        if context.afresh:
            wanted += [section for section in self._sections if section.delete]
        return await context.handheld.registry.differences(wanted)


def _lasting_changes(sections: list[Section], later: list[Section]) -> Iterator[Section]:
    """What is left of `sections` once they and then `later` have been applied, last first."""
    deleted: list[KeyPath] = []
    created: list[KeyPath] = []
    assigned: set[tuple[str, str]] = set()
    for number, section in reversed(list(enumerate(sections + later))):
        key, changes = section.key, list[Assignment]()
        if any(map(key.is_within, deleted)):
            continue
        (deleted if section.delete else created).append(key)
        for change in reversed(section.assignments):
            if (name := (str(key).lower(), change.name.lower())) not in assigned:
                assigned.add(name)
                changes.insert(0, change)
        is_refilled = section.delete and any(each.is_within(key) for each in created)
        if number < len(sections) and not is_refilled:
            yield replace(section, assignments=changes)


class Import(FileStep, _RegistryStep):
    action: Literal["import"] = Field(description="Import a .reg file.")
    encoding: Encoding = None

    def _check(self) -> None:
        try:
            self._sections = read_reg_file(self.path, self.encoding)
        except BadLine as error:
            if self.template:
                error.advice = (
                    f"{error.advice} A placeholder must be in quotes or in a key. For a number,"
                    ' use a step with action = "registry" and type = "dword".'
                ).lstrip()
            raise

    def _fill_contents(self, values: Values) -> None:
        """The file is parsed first, so no value can become part of its syntax."""
        self._sections = [
            replace(
                section,
                key=_filled_key(section.key, values),
                assignments=[_filled_assignment(each, values) for each in section.assignments],
            )
            for section in self._sections
        ]


class SetValue(_RegistryStep):
    action: Literal["registry"] = Field(description="Set one value in the registry.")
    key: Text = Field(description="Such as HKLM/Software/Acme.")
    name: Text = Field("@", description="The value's name. @ is the key's default value.")
    value: StrictInt | _ValueText | list[_ValueText] = Field(description="What to set it to.")
    type: Text | None = Field(None, description="As in `syncctl reg set`. Text is sz by default.")

    @property
    def title(self) -> str:
        return f"registry {self.key} {self.name}"

    def _escapes(self) -> Mapping[str, Escape]:
        return {"name": str, "value": _valid_as(self.type) if self.type else str}

    def _fills_in(self, key: str) -> bool:
        return self.template and key != "type"

    def _check(self) -> None:
        name = check_name("" if self.name == "@" else self.name)
        if self.type and not isinstance(self.value, int):
            words = [self.value] if isinstance(self.value, str) else self.value
            value = RegistryValue.from_words(words, self.type)
        else:
            value = RegistryValue.of(self.value, self.type)
        self._sections = [Section(KeyPath.parse(self.key), [Assignment(name, value)])]

    def _fill_contents(self, values: Values) -> None:
        self._sections = [
            replace(each, key=_filled_key(each.key, values)) for each in self._sections
        ]


class Provision(FileStep):
    reminder = FLUSH_ADVICE

    action: Literal["provision"] = Field(description="Apply provisioning XML or a .cpf file.")
    encoding: Encoding = None
    _document: str = PrivateAttr()

    async def look(self, context: Context) -> Differences | None:
        """The same file can decode to another document, with another encoding or release."""
        applied = context.written.notes.get(context.key)
        if (
            context.afresh
            or applied == [self._sha256()]
            or (not applied and self._document.isascii())
        ):
            return None
        return {self.file: f"{self.file} may have been read differently when it was applied"}

    def _sha256(self) -> str:
        return hashlib.sha256(self._document.encode()).hexdigest()

    async def perform(self, context: Context) -> str:
        await apply_document(context.handheld.session, self._document, f"cannot apply {self.file}")
        context.written.notes[context.key] = [self._sha256()]
        return "applied"

    def _check(self) -> None:
        self._document = read_provisioning_file(self.path, self.encoding)

    def _fill_contents(self, values: Values) -> None:
        # The reader leaves no comments or CDATA sections, in which escaping would not work.
        self._document = values.fill(self._document, as_xml)


class SetClock(Step):
    recurring = confirms = True

    action: Literal["clock"] = Field(description="Set the handheld's clock.")
    time: Annotated[Literal["utc", "local"], BeforeValidator(keyword)] = Field(
        "utc", description="Use local if the handheld's time zone is unset."
    )

    async def perform(self, context: Context) -> str:
        await context.handheld.clock.set(local=self.time == "local")
        return f"set to {'local time' if self.time == 'local' else 'UTC'}"


def _filled_key(key: KeyPath, values: Values) -> KeyPath:
    return KeyPath(key.root, tuple(values.fill(part, as_key_name) for part in key.parts))


def _filled_assignment(assignment: Assignment, values: Values) -> Assignment:
    value = assignment.value
    if value and isinstance(content := value.content, str | list):
        filled = (
            values.fill(content) if isinstance(content, str) else list(map(values.fill, content))
        )
        if filled != content:
            value = RegistryValue.of(filled, value.type)
    return replace(assignment, name=check_name(values.fill(assignment.name)), value=value)


@cache
def _valid_as(type: str) -> Escape:
    def checked(value: str) -> str:
        try:
            RegistryValue.from_words([value], type)
        except InvalidInput as error:
            raise ValueError(error.message) from error
        return value

    return checked
