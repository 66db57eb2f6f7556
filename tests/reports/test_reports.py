"""Each report in this folder is a test: put one here, and it is replayed.

Each call must end as it did for its owner. A reply that was malformed may have become readable,
and must have if the file's name ends in `-mended.zip`.
"""

import asyncio
import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from syncd.bus.connection import SYSTEM_BUS_VARIABLE
from syncd.client.client import Client
from syncd.errors import DeviceLost, ProtocolError
from syncd.handheld.session import Session
from syncd.simulator.demo import replay_environment
from syncd.simulator.reports import read_report
from syncd.wince.rapi import calls
from syncd.wince.rapi.results import DatabaseInfo
from syncd.wince.win32 import CallFailed

REPORTS = sorted(Path(__file__).parent.glob("*.zip"))
LEFT_OUT = {"xml": "", "properties": (), "sort_orders": (), "info": DatabaseInfo("")}


def call_of(exchange):
    kind = getattr(calls, exchange.call)
    known = LEFT_OUT | {"data": bytes(exchange.request.get("size", 0))} | exchange.request
    return kind(
        **{
            field.name: known.get(field.name, 0)
            for field in dataclasses.fields(kind)
            if field.name in known or field.default is dataclasses.MISSING
        }
    )


async def check_calls(client, info, recorded, *, mended):
    with ExitStack() as stack:
        sessions = {}
        for exchange in recorded.exchanges:
            if exchange.session not in sessions:
                session = Session(await client.open_session(info), info.generation)
                sessions[exchange.session] = stack.enter_context(closing(session))
            session, call = sessions[exchange.session], call_of(exchange)
            if exchange.ending:
                if exchange.ending == "silence":
                    asyncio.get_running_loop().call_later(0.1, session.close)
                with pytest.raises((DeviceLost, ProtocolError)):
                    await session.call(call)
                continue
            try:
                await session.call(call)
                outcome = ""
            except CallFailed as failure:
                outcome = f"({failure.code})"
            except ProtocolError:
                assert exchange.outcome.startswith("malformed") and not mended, exchange
                continue
            if not exchange.outcome.startswith("malformed"):
                assert exchange.outcome.rpartition(" ")[2] == outcome, exchange


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.name)
async def test_a_report_replays(path):
    report, notes = read_report(path), []
    async with (
        replay_environment(report, notes.append) as environment,
        Client(environment[SYSTEM_BUS_VARIABLE], 60) as client,
    ):
        assert len(await client.accelerators()) == len(report.accelerators)
        for info, recorded in zip(await client.handhelds(), report.handhelds, strict=True):
            assert (info.generation, info.state) == (recorded.generation, recorded.state)
            await check_calls(client, info, recorded, mended=path.stem.endswith("-mended"))
    assert report.dropped_exchanges or not [note for note in notes if "no reply" in note]
