import pytest

from syncd import AcceleratorInfo, AcceleratorUsage, HandheldInfo, HandheldUsage, is_in_use

MIB, GIB = 2**20, 2**30


def processes(*types_and_sizes):
    return [{"pid": 1, "type": type, "memory_bytes": size} for type, size in types_and_sizes]


def card(memory, type="gpu"):
    return AcceleratorInfo(id="a", name="a", type=type, memory_bytes=memory)


DESKTOP = processes(("graphics", 3 * GIB), ("compute+graphics", 258 * MIB))


@pytest.mark.parametrize(
    ("memory", "figures", "expected"),
    [
        pytest.param(80, {}, False, id="nothing known"),
        pytest.param(8, {"asleep": True}, False, id="asleep"),
        pytest.param(140, {"memory_used_bytes": 700 * MIB, "processes": []}, False, id="idle"),
        pytest.param(
            8,
            {"busy_percent": 35, "memory_used_bytes": 3500 * MIB, "processes": DESKTOP},
            False,
            id="desktop",
        ),
        pytest.param(4, {"memory_used_bytes": 1500 * MIB}, False, id="desktop, no processes"),
        pytest.param(8, {"busy_percent": 99, "processes": DESKTOP}, True, id="game"),
        pytest.param(80, {"processes": processes(("compute", None))}, True, id="paused job"),
        pytest.param(
            24, {"processes": processes(("compute+graphics", 9 * GIB))}, True, id="renderer"
        ),
        pytest.param(80, {"memory_used_bytes": 72 * GIB, "processes": []}, True, id="hidden job"),
    ],
)
def test_who_makes_a_card_taken(memory, figures, expected):
    assert is_in_use(card(memory * GIB), AcceleratorUsage(**figures)) is expected


@pytest.mark.parametrize(("used", "expected"), [(5, False), (9, True)])
def test_a_desktop_may_fill_more_of_an_integrated_gpu(used, expected):
    usage = AcceleratorUsage(busy_percent=3, memory_used_bytes=used * GIB, processes=[])
    unified = {"opencl": {"CL_DEVICE_HOST_UNIFIED_MEMORY": True}}
    assert is_in_use(card(16 * GIB).model_copy(update=unified), usage) is expected
    assert is_in_use(card(16 * GIB), usage)


def test_only_a_card_can_be_in_use():
    busy = AcceleratorUsage(busy_percent=100)
    assert is_in_use(card(GIB), busy)
    assert not is_in_use(card(GIB, "cpu"), busy)
    assert not is_in_use(card(GIB), None)
    assert not is_in_use(HandheldInfo(id="a", name="a", generation="modern"), HandheldUsage())
