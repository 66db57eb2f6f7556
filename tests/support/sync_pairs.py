"""Fixtures for folder sync."""

import pytest

pytest.register_assert_rewrite("tests.tools.sync.pair")


@pytest.fixture
def sync_state(tmp_path, monkeypatch):
    """The folder in which this test's syncs keep their state."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))
    return tmp_path / "xdg-state" / "syncd" / "sync"


@pytest.fixture
async def pair(request, tmp_path, sync_state):
    """A local folder and one on a handheld, neither of which exists yet.

    The handheld is modern, unless the test also uses the fixture `generation`.
    """
    from tests.tools.sync.pair import pair_in

    generation = "modern"
    if "generation" in request.fixturenames:
        generation = request.getfixturevalue("generation")
    async with pair_in(tmp_path, generation, storage_card=2**30) as made:
        yield made


@pytest.fixture
def second_user(pair, tmp_path, monkeypatch):
    """The same two folders, synced with another state folder."""

    class SecondUser(type(pair)):
        async def sync(self, **options):
            with monkeypatch.context() as patch:
                patch.setenv("XDG_STATE_HOME", str(tmp_path / "second-state"))
                return await super().sync(**options)

    return SecondUser(pair.unit, pair.here)
