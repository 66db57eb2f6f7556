"""The interfaces that do not depend on a kind of device, and the parsing of their options."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from syncd.bus import names
from syncd.bus.interfaces import Interface, Method
from syncd.bus.properties import from_properties
from syncd.errors import InvalidInput
from syncd.models import DaemonInfo, DeviceInfo
from syncd.util.documents import describe_invalid

MANAGER = Interface(
    names.MANAGER,
    {
        "GetAllDevices": Method(
            returns={"devices": "ao"}, summary="In the order of their numbers."
        ),
        "ListDevices": Method(
            returns={"devices": "aa{sv}"}, summary="The Device1 properties of every device."
        ),
        "ListUsage": Method(
            returns={"usage": "a{oa{sv}}"}, summary="What GetUsage gives, for every device."
        ),
        "Subscribe": Method(
            summary="Keep Usage1 current until Unsubscribe, or until the caller leaves the bus. "
            "Waits up to 2 s for the first readings."
        ),
        "SubscribeTo": Method({"kind": "s"}, summary="As Subscribe, for one Kind of device."),
        "Unsubscribe": Method(summary="End all of this connection's subscriptions."),
        "FindDevice": Method(
            {"query": "s"}, {"device": "o"}, "By path, dev0, 0, id, name, model or part of a name."
        ),
        "Refresh": Method(
            summary="Probe the OpenCL drivers again; waits up to 4 s, then slow ones are Pending."
        ),
        "Reserve": Method(
            {"candidates": "ao", "count": "u", "why": "s", "options": "a{sv}"},
            {"hold": "h", "devices": "ao"},
            "Hold count of the candidates (none named: the best accelerators, all of one type; "
            "count 0: all that are free) until every copy of the descriptor is closed. "
            "Options: Kind (s), Type (s), Among (as: ids of the accelerators that may be given), "
            "Wait (b: false fails with Reserved), Timeout (d: seconds to wait, then Reserved), "
            "Inherited (as: ids that the caller's parent holds for it; it overtakes those who wait "
            "for them), Tag (s), Idle (b: pass over a card that someone is computing on or that "
            "cannot be read; true unless the very devices are named), "
            "MinFreeMemory (t, bytes), TimeLimit (d, seconds: sets the holder's Until), "
            "Independent (b: this connection's other holds do not wait for this one), "
            "Resume (b: take up the place that this Tag had before the daemon restarted, whatever "
            "the other arguments; InvalidInput if no place was kept), "
            "HolderInError (b: the error Reserved has the Holder and Pids as a second argument).",
        ),
        "ReserveFor": Method(
            {"candidates": "ao", "count": "u", "why": "s", "seconds": "d", "options": "a{sv}"},
            {"devices": "ao"},
            "As Reserve, but held for the caller's user, with no descriptor, for that long.",
        ),
        "Release": Method(
            {"devices": "as", "options": "a{sv}"},
            {"ids": "as"},
            "End the holds on these devices, named as for FindDevice; with none named, the "
            "user's holds from ReserveFor. Options: Force (b: another user's; for administrators).",
        ),
        "ShouldRelease": Method(
            {"id": "s"},
            {"wanted": "b"},
            "For a holder between two pieces of work: whether to release and queue again.",
        ),
        "ListQueue": Method(
            {"options": "a{sv}"},
            {"waiters": "aa{sv}"},
            "In order: Place (u), User (s), Uid (u), Pid (u), Why (s), Since (d), Count (u), "
            "Devices (ao), MinFreeMemoryBytes (t), Behind (as, users), Reason (s), "
            "Pids (au, the processes that Reason names), Reading (b: a card is still to be read). "
            "Options: Tag (s: only this connection's request with that Tag).",
        ),
        "Drain": Method(
            {"device": "s", "why": "s"},
            summary="For administrators. Grant it to nobody until Undrain, even after a reboot.",
        ),
        "Undrain": Method({"device": "s"}, {"was_drained": "b"}, "For administrators."),
        "ListHistory": Method(
            {"options": "a{sv}"},
            {"rows": names.HISTORY_ROWS},
            "Up to 2000 rows, newest first: number, time, event, device id, name, user, uid, pid, "
            "why, reason, seconds. Options: Since (d), Until (d), User (s), Device (s, id), "
            "Type (s), Before (t, a row's number), After (t: oldest first, leaving out the rows at "
            "Since itself up to this number).",
        ),
        "SumHistory": Method(
            {"by": "s", "options": "a{sv}"},
            {"totals": "aa{sv}"},
            "Device time by user and type, device or type: Key (s), Name (s), Type (s), Holds (t), "
            "Seconds (d), SampledPercent (d) and, unless that is 0, BusySeconds (d) and "
            "UnreservedSeconds (d). Options: Since, Until, User, Device, Type.",
        ),
        "CancelReserve": Method(
            {"tag": "s"}, summary="Fail this connection's waiting Reserve calls with that Tag."
        ),
        "CancelWaiter": Method(
            {"pid": "u"},
            summary="Fail the queued requests of that process. Another user's needs an "
            "administrator.",
        ),
        "GetRights": Method(
            returns={"actions": "a{sb}"},
            summary="For each polkit action, whether the caller has it without a prompt.",
        ),
        "AddLink": Method(
            {"link": "a{sv}"},
            summary="For root. The keys of a link in the config file, in CamelCase.",
        ),
        "RemoveLink": Method({"name": "s"}, summary="For root. An unknown name is no error."),
    },
    {"DeviceAdded": {"device": "o"}, "DeviceRemoved": {"device": "o"}, "QueueChanged": {}},
    DaemonInfo,
)
DEVICE = Interface(
    names.DEVICE,
    {
        "GetAllProperties": Method(
            returns={"properties": "a{sv}"}, summary="Of all its interfaces."
        ),
        "GetUsage": Method(
            returns={"usage": "a{sv}"},
            summary="What it is doing now, within 2 s. A figure that is unknown is absent. "
            "All devices: Kind (s), Time (d, seconds since the epoch), "
            "and Activity (s), Reason (s) and IdleSince (d) as in Usage1. "
            "Accelerators: BusyPercent (d), MemoryUsedBytes (t), MemoryFreeBytes (t), "
            "TemperatureCelsius (d), PowerWatts (d), Asleep (b), InUse (b), "
            "Processes (aa{sv}: Pid u, Uid u, User s, MemoryBytes t, Type s). "
            "Handhelds: BatteryPercent (u), OnAc (b), StorageFreeBytes (t).",
        ),
    },
    model=DeviceInfo,
)

Model = TypeVar("Model", bound=BaseModel)


def parse_options(model: type[Model], given: dict[str, Any]) -> Model:
    """A method's `a{sv}` argument as a validated model."""
    try:
        return from_properties(model, given)
    except ValidationError as error:
        cause = describe_invalid(error).removesuffix(" (keys are in lower case)")
        raise InvalidInput(cause) from error
