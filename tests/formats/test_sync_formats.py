import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from syncd.errors import InvalidInput
from syncd.handheld.relative_paths import Excludes
from syncd.tools.sync import formats
from syncd.tools.sync.deletions import KeptCopies
from syncd.tools.sync.folder import Place
from syncd.tools.sync.pairing import MAX_PAIRS, Marker, RunCounts
from syncd.tools.sync.state import State
from syncd.tools.sync.trash import Trash
from syncd.util.durable import NewerFormat
from tests.tools.sync.pair import Pair, tree, write

SAMPLES = Path(__file__).parent / "samples" / "sync-1"
COUNTED = SAMPLES.with_name("sync-run-counts-1")


def install(pair, sync_state, samples):
    """The sample's pair, from whose local folder `Jobs/Straße é.csv` has since been deleted."""
    write(pair.here, {"Jobs": None, "notes.txt": "notes\n"})
    write(pair.there, {"Jobs/Straße é.csv": "1,2,3\n", "notes.txt": "notes\n"})
    shutil.copy(samples / "marker.json", pair.there / ".syncd-marker")
    shutil.copy(samples / "folder.json", pair.here / ".syncd-folder")
    ids = [formats.load(samples / name, Marker).id for name in ("marker.json", "folder.json")]
    sync_state.mkdir(parents=True)
    shutil.copy(samples / "state.sqlite", formats.state_path(".sqlite", *ids, pair.here))


async def test_a_pair_stored_by_version_1_is_still_known(pair, sync_state):
    install(pair, sync_state, SAMPLES)
    await pair.sync()
    assert pair.both() == {"Jobs": None, "notes.txt": "notes\n"}


async def test_a_collect_reaches_a_pair_that_has_no_run_counts_yet(pair, sync_state):
    install(pair, sync_state, SAMPLES)
    assert (await pair.sync(mode="collect", include="notes.txt")).changes
    await pair.sync(mode="pull")
    assert "notes.txt" in tree(pair.here)


async def test_a_copy_from_before_the_run_counts_is_known_as_older(pair, sync_state, direct):
    install(pair, sync_state, SAMPLES)
    [path] = sync_state.glob("*.sqlite")
    with closing(State(path)) as state:
        state.set_serials(state.handheld_serial, state.local_serial + 1)
    await Pair((await direct())[0], pair.here).sync()
    assert "local folder is an older copy" in (await pair.sync()).notes[0]


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("samples", [COUNTED, SAMPLES.with_name("sync-inodes-1")])
async def test_a_pair_with_run_counts_is_still_known(pair, sync_state, whole, samples):
    install(pair, sync_state, samples)
    shutil.copy(samples / "local-runs.json", pair.here / ".syncd-runs")
    if whole:
        shutil.copy(samples / "handheld-runs.json", pair.there / ".syncd-runs")
    await pair.sync()
    assert ("Jobs/Straße é.csv" in pair.both()) != whole


async def test_shared_deletions_of_version_1_still_hold(pair, sync_state):
    install(pair, sync_state, SAMPLES)
    shutil.rmtree(sync_state)
    name = f".syncd-deleted-{formats.fingerprint(formats.load(SAMPLES / 'marker.json', Marker).id)}"
    shutil.copy(SAMPLES.with_name("sync-deleted-1.json"), pair.here / name)
    assert (await pair.sync()).changes == []


def test_the_largest_run_counts_can_be_read_back():
    counts = RunCounts(version=1)
    for number in range(MAX_PAIRS + 5):
        counts = counts.after_run(f"{number:020x}", 999_999)
    counts = counts.after_collect(list(counts.runs))
    assert len(counts.runs) == MAX_PAIRS and len(counts.encode()) < formats.MAX_BYTES


def test_state_files_keep_their_names():
    assert formats.fingerprint("a", "/é") == "98cabc4265b9feae637c828bfd83e0a5"


def test_a_version_1_place_opens():
    assert formats.load(SAMPLES / "place.json", Place).on_card is False


def test_a_version_1_trash_opens(tmp_path, sync_state):
    shutil.copytree(SAMPLES / "trash", tmp_path / ".syncd-trash")
    [file] = Trash(tmp_path).files()
    assert (file.side, file.path, file.file.read_text()) == ("handheld", "notes.txt", "old\n")


@pytest.mark.parametrize("model", [KeptCopies, Marker, Place, RunCounts])
def test_a_newer_version_is_refused(model):
    with pytest.raises(NewerFormat, match="sample has format version 2"):
        formats.decode(b'{"version": 2, "id": []}', model, "sample")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 70), st.binary(max_size=4))
def test_any_bytes_are_a_marker_or_none_or_refused(offset, patch):
    whole = (SAMPLES / "marker.json").read_bytes()
    with suppress(NewerFormat):
        marker = formats.decode(whole[:offset] + patch + whole[offset + len(patch) :], Marker, "")
        assert marker is None or len(bytes.fromhex(marker.id)) == 16


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.text("ab/*?[]!^-\\\\#: \n\0é\udcff", max_size=8))
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_any_text_is_an_exclude_pattern_or_refused(pattern):
    with suppress(InvalidInput):
        assert Excludes([pattern, "x"]).match("X", is_folder=False)
