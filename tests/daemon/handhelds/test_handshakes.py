import asyncio
import socket
import uuid

import pytest

from syncd import errors
from syncd.daemon.handhelds.docks import MAX_HALF_OPEN
from tests.support.daemons import free_link, link_toml
from tests.support.wire import (
    descriptors_of,
    legacy_info,
    modern_info,
    settled_descriptors,
    until,
    words,
)

PING = words(0x12345678)
GUID = uuid.UUID("12345678-9abc-def0-1122-334455667788")


async def test_modern_handshake_one_byte_at_a_time(daemon, client, dial):
    line = await dial(daemon.link.modern_port)
    for byte in words(0, 6) + modern_info("Лазер", guid=GUID):
        line.send(bytes([byte]))
        await client.daemon()  # a round trip, so that the daemon reads each byte alone
    await line.expect(words(3, 7, 8, 4, 5))
    info = await client.wait_for("лазер")
    assert (info.path, info.generation, info.state) == ("/org/synce/dev0", "modern", "ready")
    assert (info.os_major, info.os_minor, info.os_build, info.cpu) == (5, 2, 21139, "ARM")
    assert (info.model, info.platform, info.partner_ids) == ("MC9090", "PocketPC", [1234])
    assert (info.guid, info.link, info.address) == (str(GUID), "test", "127.0.0.1")


async def test_version_request_after_the_info_is_answered(daemon, dial):
    line = await dial(daemon.link.modern_port, words(0) + modern_info() + words(2, 6))
    await line.expect(words(3, 7, 8, 4, 5))


async def test_two_legacy_units_of_one_name_are_two_devices(daemon, client, dial):
    for _ in range(2):
        await dial(daemon.link.legacy_port, legacy_info())
    first, second = await until(client, lambda devices: len(devices) == 2)
    assert first.id != second.id
    assert (first.name, first.model, first.os_build, first.guid) == ("Pocket_PC", "iPAQ", 1088, "")
    with pytest.raises(errors.AmbiguousDevice, match=r"dev0 .*dev1"):
        await client.device("pocket_pc")


async def test_a_number_returns_to_its_device_and_passes_to_no_other(daemon, client, dial):
    async def visit(port, greeting):
        line = await dial(port, greeting)
        info = await client.wait_for()
        line.close()
        await client.wait_gone()
        return info.label

    modern, legacy = daemon.link.modern_port, daemon.link.legacy_port
    visits = [(modern, modern_info(guid=GUID)), (legacy, legacy_info()), (modern, modern_info())]
    labels = [await visit(*each) for each in visits + visits[:2]]
    assert labels == ["dev0", "dev1", "dev2", "dev0", "dev3"]


async def test_a_redial_replaces_the_connection_that_was_left_open(daemon, client, dial):
    stale = await dial(daemon.link.modern_port, modern_info("Before", guid=GUID))
    await client.wait_for("Before")
    await dial(daemon.link.modern_port, modern_info("After", guid=GUID))
    await stale.until_closed()
    assert [(each.label, each.name) for each in await client.devices()] == [("dev0", "After")]


async def test_a_cloned_guid_gets_an_id_of_its_own(daemon, client, dial):
    for source in ("127.0.0.2", "127.0.0.3"):
        await dial(daemon.link.modern_port, modern_info(guid=GUID), source)
    devices = await until(client, lambda devices: len(devices) == 2)
    assert len({device.id for device in devices}) == 2


async def test_legacy_units_are_pinged_and_dropped_when_silent(start_daemon, client, dial):
    daemon = await start_daemon("[handheld]\nping_interval = 0.08\n")
    line = await dial(daemon.link.legacy_port, legacy_info())
    for _ in range(5):
        await line.expect(PING)
        line.send(PING)
    assert len(await client.devices()) == 1
    assert await line.until_closed() == PING * 12
    assert await client.devices() == []


async def test_a_legacy_unit_is_pinged_at_once(start_daemon, dial):
    daemon = await start_daemon("[handheld]\nping_interval = 600\n")
    await (await dial(daemon.link.legacy_port, legacy_info())).expect(PING)


async def test_a_text_offset_of_zero_is_empty_text(daemon, client, dial):
    packet = bytearray(legacy_info())
    packet[8 + 0x20 : 8 + 0x24] = words(0)
    await dial(daemon.link.legacy_port, packet)
    info = await client.wait_for()
    assert (info.name, info.platform, info.model) == ("Pocket_PC", "PocketPC", "")


async def test_bad_connections_are_dropped_and_disturb_nobody(start_daemon, client, dial):
    daemon = await start_daemon("[handheld]\nhandshake_timeout = 2\n")
    modern, legacy = daemon.link.modern_port, daemon.link.legacy_port
    await dial(modern, modern_info("Bystander"))
    await client.wait_for("Bystander")
    cases = [
        (modern, words(4, 0xFFFFFFF0), "limit is 2048"),
        (modern, words(4, 8) + bytes(8), "cut short"),
        (modern, b"GET / HTTP/1.1\r\n", "neither a greeting nor a session"),
        (modern, words(0, 99), "0x63"),
        (modern, bytes(8192), "keeps sending"),
        (modern, words(0), "within 2 s"),
        (legacy, words(0, 0x7FFFFFF0), "limit is 2048"),
        (legacy, words(0, 40) + b"\xff" * 40, "outside itself"),
        (legacy, legacy_info() + b"\x01" * 8192, "keeps sending"),
    ]
    for port, garbage, cause in cases:
        await (await dial(port, garbage)).until_closed()
        assert cause in (await client.daemon()).links[0].error
    assert [device.name for device in await client.devices()] == ["Bystander"]


async def test_a_flood_pushes_out_only_its_own_connections(start_daemon, client, dial):
    daemon = await start_daemon("[handheld]\nhandshake_timeout = 600\n")
    before = await settled_descriptors(daemon, client)
    slow = await dial(daemon.link.modern_port, words(0), "127.0.0.2")
    await slow.expect(words(3))
    flood = [await dial(daemon.link.modern_port) for _ in range(MAX_HALF_OPEN + 200)]
    await flood[200].until_closed()
    assert descriptors_of(daemon.pid) <= before + MAX_HALF_OPEN + 1
    slow.send(modern_info("Patient"))
    assert (await client.wait_for()).name == "Patient"


async def test_links_on_one_address_are_told_apart_by_the_peer(start_daemon, client, dial):
    left = free_link(name="left", device_address="127.0.0.2")
    right = left.model_copy(update={"name": "right", "device_address": "127.0.0.3"})
    await start_daemon(link_toml(right), link=left)
    stranger = await dial(left.modern_port, words(0), "127.0.0.4")
    assert await stranger.until_closed() == b""
    await dial(left.modern_port, modern_info(), "127.0.0.3")
    assert (await client.wait_for()).link == "right"


async def test_the_wake_up_is_repeated(start_daemon):
    link = free_link(device_address="127.0.0.2", wake=True)
    with socket.socket(type=socket.SOCK_DGRAM) as handheld:
        handheld.bind(("127.0.0.2", link.device_wake_port))
        handheld.setblocking(False)
        await start_daemon("[handheld]\nwake_interval = 0.05\n", link=link)
        for _ in range(3):
            assert await asyncio.get_running_loop().sock_recv(handheld, 8) == b"\x7f"


async def test_a_name_stays_text_everywhere(daemon, client, dial, syncctl):
    name = "=1+1\x1b[2J\nFAKE\u202e\ud800"
    await dial(daemon.link.modern_port, modern_info(name))
    assert (await client.wait_for()).name == name.replace("\ud800", "\ufffd")
    shown = [(await syncctl(*command)).out for command in (["list"], ["info"], ["list", "--csv"])]
    for text in (*shown, daemon.log()):
        assert r"=1+1\x1b[2J\nFAKE\u202e" in text
    assert ",'=1+1" in shown[2]
