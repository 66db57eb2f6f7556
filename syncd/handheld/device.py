"""An open handheld: its files, registry, programs and clock, and the sessions that serve them."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import cleanup, names
from syncd.handheld.files import Files
from syncd.handheld.local import LocalPath, as_local_path
from syncd.handheld.names import RemotePath
from syncd.handheld.niceties import Niceties
from syncd.handheld.report import OnProgress, TransferReport
from syncd.handheld.session import OpenSocket, Session
from syncd.models import Generation, HandheldInfo
from syncd.wince.rapi import calls
from syncd.wince.win32 import CallFailed

if TYPE_CHECKING:
    from syncd.handheld.clock import Clock
    from syncd.handheld.programs import Programs
    from syncd.handheld.registry import Registry
    from syncd.handheld.status import HandheldStatus

MAX_SESSIONS = 4

Item = TypeVar("Item")


class Handheld:
    """An async context manager. Each part is imported on first use, to keep commands quick."""

    session: Session
    files: Files

    def __init__(self, info: HandheldInfo, open_socket: OpenSocket) -> None:
        self.info = info
        self._open_socket = open_socket

    async def __aenter__(self) -> Self:
        self.session = await open_session(self.info, self._open_socket, Niceties(self.info.name))
        self.files = Files(self.session)
        self._sessions = [self.session]
        self._openings: list[asyncio.Task[Files | None]] = []
        return self

    async def __aexit__(self, *_: object) -> None:
        for session in self._sessions:
            session.close()
        await _stop(self._openings)

    @cached_property
    def registry(self) -> "Registry":
        from syncd.handheld.registry import Registry

        return Registry(self.session)

    @cached_property
    def programs(self) -> "Programs":
        from syncd.handheld.programs import Programs

        return Programs(self.session, self.files)

    @cached_property
    def clock(self) -> "Clock":
        from syncd.handheld.clock import Clock

        return Clock(self.session, self.files)

    async def status(self) -> "HandheldStatus":
        """Battery, storage, memory and operating system."""
        from syncd.handheld.status import read_status

        return await read_status(self.session)

    async def recover(self) -> list[str]:
        """Put back the files that an interrupted collect had renamed, and give their paths."""
        return await cleanup.undo_collects(self.session)

    async def provision(self, file: LocalPath, *, encoding: str | None = None) -> str:
        """Apply a provisioning XML or `.cpf` file, and return the handheld's reply as XML."""
        from syncd.handheld.registry import provision_from_file

        return await provision_from_file(self.session, file, encoding)

    async def for_each(
        self,
        items: Iterable[Item],
        work: Callable[[Files, Item], Awaitable[object]],
        jobs: int = MAX_SESSIONS,
    ) -> None:
        """Run `work(files, item)` on up to `jobs` sessions. The first error stops all.

        Extra sessions open in the background, so one that never opens delays nothing.
        """
        pending = deque(items)
        extra = max(min(_checked_jobs(jobs), len(pending)) - 1, 0)
        while len(self._openings) < extra:
            self._openings.append(asyncio.create_task(self._open_another()))
        all_taken = asyncio.get_running_loop().create_future()

        async def drain(files: Files) -> None:
            while pending:
                await work(files, pending.popleft())
            all_taken.cancel()

        async def join_in(opening: asyncio.Task[Files | None]) -> None:
            await asyncio.wait([opening, all_taken], return_when=asyncio.FIRST_COMPLETED)
            if pending and (files := opening.result()) and not files.session.closed:
                await drain(files)

        workers = [asyncio.create_task(drain(self.files))]
        workers += [asyncio.create_task(join_in(opening)) for opening in self._openings[:extra]]
        try:
            for worker in asyncio.as_completed(workers):
                await worker
        finally:
            await _stop(workers)

    async def _open_another(self) -> Files | None:
        try:
            session = await open_session(self.info, self._open_socket, self.session.niceties)
            self._sessions.append(session)
            # A handheld may accept a connection that it then drops, or never serves.
            await session.call(calls.GetFileAttributes(names.ROOT))
        except CallFailed:
            pass
        except (SyncdError, OSError):
            return None
        if self.session.is_reconnecting:
            session.close()  # It may have taken the only place that the handheld has.
        return Files(session)

    async def push(
        self,
        sources: LocalPath | Iterable[LocalPath],
        target: RemotePath,
        *,
        jobs: int = MAX_SESSIONS,
        resume: bool = False,
        on_progress: OnProgress | None = None,
        substitutes: Mapping[Path, Path] | None = None,
    ) -> TransferReport:
        """Copy files and folders to the handheld, named as by `cp -r`.

        One file's failure does not stop the rest: it is in the report. A file that is a key of
        `substitutes` keeps its name, and gets the contents of the other file. With `resume`, a
        large file is continued where an interrupted run stopped.
        """
        from syncd.handheld.transfer import Push

        for_each = partial(self.for_each, jobs=_checked_jobs(jobs))
        copy = Push(self.files, for_each, on_progress, resume=resume)
        return await copy.run(_texts(sources), _text("target", target), substitutes or {})

    async def pull(
        self,
        sources: RemotePath | Iterable[RemotePath],
        target: LocalPath,
        *,
        jobs: int = MAX_SESSIONS,
        resume: bool = False,
        on_progress: OnProgress | None = None,
    ) -> TransferReport:
        """Copy files and folders from the handheld, as `push` does. Sources may hold wildcards."""
        from syncd.handheld.transfer import Pull

        for_each = partial(self.for_each, jobs=_checked_jobs(jobs))
        copy = Pull(self.files, for_each, on_progress, resume=resume)
        return await copy.run(_texts(sources), _text("target", target))


async def open_session(info: HandheldInfo, open_socket: OpenSocket, niceties: Niceties) -> Session:
    return Session(
        await open_socket(),
        Generation(info.generation),
        device_key=f"{info.id} {info.address}",
        identity=info.guid or f"{info.name} {info.model} {info.partner_ids}",
        open_socket=open_socket,
        niceties=niceties,
    )


def _checked_jobs(jobs: int) -> int:
    if not 1 <= jobs <= MAX_SESSIONS:
        raise InvalidInput(f"jobs must be from 1 to {MAX_SESSIONS}")
    return jobs


def _texts(sources: LocalPath | Iterable[LocalPath]) -> list[str]:
    if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
        return [_text("sources", sources)]
    return [_text("sources", source) for source in sources]


def _text(name: str, path: LocalPath) -> str:
    """The path as it was written, since a final slash or dot has a meaning, as it has to `cp`."""
    as_local_path(name, path)
    return os.fsdecode(path)


async def _stop(tasks: Iterable[asyncio.Task[object]]) -> None:
    """Cancel tasks, and wait while they clean up."""
    for task in (tasks := list(tasks)):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
