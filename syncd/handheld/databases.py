"""A legacy handheld's object-store databases."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from syncd.errors import ProtocolError, SyncdError
from syncd.handheld import names
from syncd.handheld.session import Session
from syncd.util.text import format_size
from syncd.wince.databases import Database, Record, encode_properties
from syncd.wince.rapi import calls
from syncd.wince.rapi.results import DatabaseInfo
from syncd.wince.win32 import CallFailed, Error

MAX_DATABASE_BYTES = 64 * 2**20

_READ_ATTEMPTS = 3
_SETS_TYPE_AND_SORT_ORDERS = 2 | 4


class Databases:
    """Each database is given by its name, in any case."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def supported(self) -> bool:
        return self._session.supports(calls.FindAllDatabases)

    async def list_names(self) -> list[str]:
        return [info.name for info in await self._list()]

    async def read(self, name: str) -> Database | None:
        """The whole database, or None if there is none. One that changes is read again."""
        what, info = f"cannot read the database {name}", await self._find(name)
        for _ in range(_READ_ATTEMPTS):
            if info is None:
                return None
            records = await self._read_records(info.oid, what)
            before, info = info, await self._find(name)
            # A failed read can look like the end, so the count is checked too.
            if info == before and len(records) >= before.records:
                return Database(before.name, before.type, before.sort_orders, records, before.flags)
        raise SyncdError(
            f"{what}: it keeps changing, or gives fewer records than it lists",
            "Close the program that uses it, and try again.",
        )

    async def create(self, schema: Database) -> None:
        """Create an empty database with this name, type and sort orders."""
        request = calls.CreateDatabase(schema.name, schema.type, schema.sort_orders)
        await self._session.call(request, f"cannot create the database {schema.name}")

    async def set_schema(self, schema: Database) -> None:
        """Give an existing database this type and these sort orders."""
        what = f"cannot set the type and sort orders of the database {schema.name}"
        info = DatabaseInfo(
            schema.name,
            flags=_SETS_TYPE_AND_SORT_ORDERS,
            type=schema.type,
            sort_orders=schema.sort_orders,
        )
        oid = await self._oid_of(schema.name, what)
        await self._session.call(calls.SetDatabaseInfo(oid, info), what)

    async def add(
        self, name: str, records: Iterable[Record], on_added: Callable[[Record], object]
    ) -> None:
        """Add copies of these records. The handheld gives each a new id."""
        what = f"cannot write to the database {name}"
        async with self._opened(await self._oid_of(name, what), what) as handle:
            for record in records:
                await self._session.call(calls.WriteRecordProps(handle, 0, record.properties), what)
                on_added(record)

    async def delete(self, name: str, records: Iterable[Record]) -> None:
        what = f"cannot delete a record from the database {name}"
        async with self._opened(await self._oid_of(name, what), what) as handle:
            for record in records:
                await self._session.call(calls.DeleteRecord(handle, record.oid), what)

    async def _list(self) -> tuple[DatabaseInfo, ...]:
        return await self._session.call(calls.FindAllDatabases(), "cannot list the databases")

    async def _find(self, name: str) -> DatabaseInfo | None:
        found = (info for info in await self._list() if names.fold(info.name) == names.fold(name))
        return next(found, None)

    async def _oid_of(self, name: str, what: str) -> int:
        if (info := await self._find(name)) is None:
            raise CallFailed(Error.FILE_NOT_FOUND, what)
        return info.oid

    async def _read_records(self, oid: int, what: str) -> tuple[Record, ...]:
        records: dict[int, Record] = {}
        size = 0
        async with self._opened(oid, what) as handle:
            while record := await self._next_record(handle, what):
                if record.oid in records:
                    raise ProtocolError(f"{what}: ReadRecordProps gave the same record twice")
                records[record.oid] = record
                # Even an empty record counts, so that no endless series of them is accepted.
                size += max(len(encode_properties(record.properties)), 64)
                if size > MAX_DATABASE_BYTES:
                    limit = format_size(MAX_DATABASE_BYTES)
                    raise SyncdError(f"{what}: it is larger than the limit of {limit}")
        return tuple(records.values())

    async def _next_record(self, handle: int, what: str) -> Record | None:
        try:
            return await self._session.call(calls.ReadRecordProps(handle), what)
        except CallFailed as failure:
            if failure.code not in (0, Error.NO_MORE_ITEMS):
                raise
            return None

    @asynccontextmanager
    async def _opened(self, oid: int, what: str) -> AsyncIterator[int]:
        handle = (await self._session.call(calls.OpenDatabase(oid), what)).handle
        try:
            yield handle
        finally:
            # Each write is complete when its call returns, so a failure to close loses nothing.
            with suppress(SyncdError):
                await self._session.call(calls.CloseHandle(handle))
