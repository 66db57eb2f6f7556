"""A granted reservation, and the files through which a restarted daemon finds it again."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import Self

from pydantic import Field

from syncd.daemon.runtime import RuntimeRecord, load_record, save_record
from syncd.errors import SyncdError
from syncd.models import Holder

log = logging.getLogger(__name__)


class HoldRecord(RuntimeRecord):
    holder: Holder
    # The ids that any later daemon gives to the same devices.
    ids: list[str]
    # The other ids, each with its attachment: see Registry.add.
    temporary_ids: dict[str, str] = Field(default_factory=dict)
    # The devices' names, for the history of one that is unplugged when the hold ends.
    names: dict[str, str] = Field(default_factory=dict)
    # The hold lasts this much longer than `holder.until`, while its command is being stopped.
    grace_seconds: float = 0
    # The devices that the user also has a timed hold on, each with the id in that hold.
    # The history counts this hold only from the moment when that one ends.
    within: dict[str, str] = Field(default_factory=dict)
    counted_since: dict[str, float] = Field(default_factory=dict)


class Hold:
    _outlasts_reboot = False

    def __init__(self, path: Path, record: HoldRecord) -> None:
        self.record, self._path = record, path
        self.timer: asyncio.TimerHandle | None = None

    @property
    def holder(self) -> Holder:
        return self.record.holder

    @property
    def ids(self) -> list[str]:
        return [*self.record.ids, *self.record.temporary_ids]

    @property
    def ends_at(self) -> float | None:
        return self.holder.until and self.holder.until + self.record.grace_seconds

    def save(self) -> None:
        save_record(self._path, self.record, flush=self._outlasts_reboot)

    def try_to_save(self) -> None:
        try:
            self.save()
        except SyncdError as error:
            log.warning("%s", error)

    def drop(self, device_id: str) -> None:
        """Give up one device. The caller saves the hold, or releases it if none is left."""
        self.record.within.pop(device_id, None)
        if self.record.temporary_ids.pop(device_id, None) is None:
            self.record.ids.remove(device_id)

    def close(self) -> None:
        """Stop watching, and leave the hold for the next daemon."""
        if self.timer:
            self.timer.cancel()

    def release(self) -> None:
        self.close()
        _delete(self._path)


class TimedHold(Hold):
    """One device, held for a user until a set time. No process is needed to keep it."""

    _outlasts_reboot = True

    @classmethod
    def create(cls, folder: Path, record: HoldRecord) -> Self:
        hold = cls(folder / f"{secrets.token_hex(8)}.timed", record)
        hold.save()
        return hold

    @classmethod
    def surviving(cls, folder: Path) -> Iterator[Self]:
        for path in sorted(folder.glob("*.timed")):
            try:
                yield cls(path, load_record(path, HoldRecord))
            except SyncdError as error:
                log.warning("ignoring a reservation: %s", error)


class DescriptorHold(Hold):
    """A FIFO that lasts while any copy of its writing end is open."""

    def __init__(self, fifo: Path, record: HoldRecord, connection: str = "") -> None:
        super().__init__(fifo.with_suffix(".json"), record)
        self.connection = connection
        self._reading_end = FileIO(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
        self._process: FileIO | None = None

    @classmethod
    def create(cls, folder: Path, record: HoldRecord, connection: str) -> tuple[Self, FileIO]:
        """Return the hold, and the descriptor for its holder."""
        fifo = folder / f"{secrets.token_hex(8)}.fifo"
        with ExitStack() as on_failure:
            on_failure.callback(_delete, fifo)
            try:
                os.mkfifo(fifo, 0o600)
                hold = cls(fifo, record, connection)
                on_failure.callback(hold.close)
                hold.save()
                descriptor = FileIO(os.open(fifo, os.O_WRONLY), "w")
            except OSError as error:
                raise SyncdError(f"the daemon cannot make {fifo}: {error.strerror}") from error
            on_failure.pop_all()
        return hold, descriptor

    @classmethod
    def surviving(cls, folder: Path) -> Iterator[Self]:
        for fifo in sorted(folder.glob("*.fifo")):
            try:
                hold = cls(fifo, load_record(fifo.with_suffix(".json"), HoldRecord))
            except (OSError, SyncdError) as error:
                log.warning("dropping a reservation: %s", error)
                _delete(fifo)
                continue
            if not hold._has_writer():
                hold.release()
                continue
            if hold.holder.since is None:
                # The first release stored no time, but it made the FIFO at the grant.
                hold.update_holder(since=fifo.stat().st_mtime)
            yield hold

    def update_holder(self, **fields: object) -> None:
        self.record.holder = self.holder.model_copy(update=fields)

    def watch(self, on_end: Callable[[], None], on_change: Callable[[], None]) -> None:
        """As with logind's inhibitors, writing to the descriptor ends the hold too."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._reading_end, on_end)

        def notice_exit() -> None:
            self._forget_process()
            if self._has_writer():
                self.update_holder(exited=True)
                on_change()

        try:
            self._process = FileIO(os.pidfd_open(self.holder.pid))
        except ProcessLookupError:
            self.update_holder(exited=True)
        except (OSError, AttributeError) as error:  # conda's Python has no pidfd_open.
            log.debug("cannot watch process %d: %s", self.holder.pid, error)
        else:
            loop.add_reader(self._process, notice_exit)

    def close(self) -> None:
        super().close()
        self._forget_process()
        asyncio.get_running_loop().remove_reader(self._reading_end)
        self._reading_end.close()

    def _has_writer(self) -> bool:
        # The read gives None while a writer has the FIFO open, and end-of-file otherwise.
        return self._reading_end.read(1) is None

    def _forget_process(self) -> None:
        if self._process:
            asyncio.get_running_loop().remove_reader(self._process)
            self._process.close()
            self._process = None


def _delete(path: Path) -> None:
    for suffix in (".json", ".fifo", ".timed"):
        with suppress(OSError):
            path.with_suffix(suffix).unlink()
