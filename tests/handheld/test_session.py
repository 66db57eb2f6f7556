"""A session against the far end of a socket pair, which each test plays by hand."""

import asyncio
import socket

import pytest

from syncd.errors import DeviceLost, ProtocolError
from syncd.handheld.session import MAX_CHUNK_BYTES, Session
from syncd.models import Generation
from syncd.wince.rapi import calls, codec
from syncd.wince.rapi.forms import words
from syncd.wince.win32 import CallFailed, Error

MODERN = Generation.MODERN
ATTRIBUTES = calls.GetFileAttributes("\\a")


class FarEnd:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def request(self):
        length = int.from_bytes(await self.reader.readexactly(4), "little")
        return codec.decode_request(MODERN, await self.reader.readexactly(length))

    async def answer(self, result):
        call = await self.request()
        self.writer.write(codec.encode_reply(MODERN, call, result))
        return call


@pytest.fixture
async def pair():
    opened = []

    async def connect(**options):
        near, far = socket.socketpair()
        session = Session(near, MODERN, **options)
        end = FarEnd(*await asyncio.open_connection(sock=far))
        opened.extend([session, end.writer])
        return session, end

    yield connect
    for each in opened:
        each.close()


async def test_calls_from_several_tasks_take_turns(pair):
    session, end = await pair()
    answers = asyncio.gather(*[session.call(calls.ReadFile(handle, 9)) for handle in range(3)])
    for handle in range(3):
        first = await end.reader.read(4096)
        assert first == codec.encode_request(MODERN, calls.ReadFile(handle, 9))
        end.writer.write(codec.encode_reply(MODERN, calls.ReadFile(handle, 9), b"%d" % handle))
    assert await answers == [b"0", b"1", b"2"]


async def test_a_refusal_has_its_code_and_words_and_leaves_the_session_usable(pair):
    session, end = await pair()
    end.writer.write(codec.encode_failure(MODERN, ATTRIBUTES, Error.ACCESS_DENIED))
    with pytest.raises(CallFailed, match="cannot look at a: access denied") as failure:
        await session.call(ATTRIBUTES, "cannot look at a")
    assert failure.value.code == Error.ACCESS_DENIED
    assert "policy" in failure.value.advice
    end.writer.write(codec.encode_reply(MODERN, ATTRIBUTES, 32))
    assert await session.call(ATTRIBUTES) == 32


async def test_a_slow_reply_that_keeps_coming_outlasts_the_time_limit(pair):
    session, end = await pair(silence=1.0)
    call = calls.ReadFile(1, 16)
    answer = asyncio.create_task(session.call(call))
    for byte in codec.encode_reply(MODERN, call, b"slow but sure"):
        end.writer.write(bytes([byte]))
        await asyncio.sleep(0.05)
    assert await answer == b"slow but sure"


async def test_silence_ends_the_session(pair):
    session, _ = await pair(silence=0.05)
    with pytest.raises(DeviceLost, match="said nothing"):
        await session.call(ATTRIBUTES)
    assert session.closed


async def test_the_end_of_the_stream_in_mid_reply_is_a_lost_device(pair):
    session, end = await pair()
    end.writer.write(words(8, 0))
    end.writer.write_eof()
    with pytest.raises(DeviceLost, match="cannot look at a: the handheld went away"):
        await session.call(ATTRIBUTES, "cannot look at a")


@pytest.mark.parametrize(("call", "length"), [(ATTRIBUTES, 2**31), (calls.ReadFile(1, 16), 2**16)])
async def test_an_oversized_frame_is_refused_without_waiting_for_it(pair, call, length):
    session, end = await pair()
    end.writer.write(words(length))
    with pytest.raises(ProtocolError, match="over the limit"):
        await session.call(call)
    with pytest.raises(DeviceLost, match="malformed"):
        await session.call(call)


async def test_a_spare_reply_is_never_taken_for_the_next_call_s(pair):
    session, end = await pair()
    end.writer.write(2 * codec.encode_reply(MODERN, ATTRIBUTES, 32))
    assert await session.call(ATTRIBUTES) == 32
    with pytest.raises(DeviceLost, match="nobody asked for"):
        await session.call(ATTRIBUTES)


async def test_a_request_larger_than_the_socket_buffer_arrives_whole(pair):
    session, end = await pair()
    call = calls.RegSetValueEx(1, "big", 3, bytes(range(256)) * 8192)
    _, received = await asyncio.gather(session.call(call), end.answer(None))
    assert received == call


async def test_a_cancelled_open_takes_its_reply_and_closes_the_handle(pair):
    session, end = await pair()
    opening = asyncio.create_task(session.call(calls.CreateFile("\\a", 0, 0, 3)))
    call = await end.request()
    opening.cancel()
    end.writer.write(codec.encode_reply(MODERN, call, 77))
    assert await end.answer(None) == calls.CloseHandle(77)
    with pytest.raises(asyncio.CancelledError):
        await opening
    assert await asyncio.gather(session.call(ATTRIBUTES), end.answer(32)) == [32, ATTRIBUTES]


async def test_a_cancelled_call_that_gets_no_reply_closes_the_socket(pair, monkeypatch):
    monkeypatch.setattr("syncd.handheld.session._CANCEL_GRACE_SECONDS", 0.01)
    session, end = await pair()
    waiting = asyncio.create_task(session.call(ATTRIBUTES))
    await end.request()
    waiting.cancel()
    assert await end.reader.read() == b""
    assert session.closed


async def test_closing_wakes_a_waiting_call(pair):
    session, end = await pair()
    waiting = asyncio.create_task(session.call(ATTRIBUTES))
    await end.request()
    session.close()
    with pytest.raises(DeviceLost):
        await waiting


@pytest.mark.parametrize(("seconds", "chunk"), [(0.01, MAX_CHUNK_BYTES), (2, 8192), (8, 4096)])
async def test_chunks_follow_the_speed_of_the_link(pair, monkeypatch, seconds, chunk):
    class Clock:
        monotonic = iter([0, 0, seconds]).__next__

    monkeypatch.setattr("syncd.handheld.session.time", Clock)
    session, end = await pair()
    await asyncio.gather(session.call(calls.ReadFile(1, 16384)), end.answer(bytes(16384)))
    assert session.chunk_size == chunk
