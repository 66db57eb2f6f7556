"""The devices' states on the bus: Usage1, the calls for usage, and subscriptions."""

from typing import Annotated, Any

from pydantic import Field

from syncd.bus import names
from syncd.bus.codec import Encoded, Variant, encode_body
from syncd.bus.interfaces import Interface
from syncd.bus.properties import to_properties, variant
from syncd.bus.server import Call, ObjectTree
from syncd.daemon.source import Parts
from syncd.daemon.states import DeviceState
from syncd.errors import DeviceLost, InvalidInput
from syncd.models import Activity, DeviceInfo, Info, Kind, Usage, Wire

# Long enough for the reading that follows a release, so that both usually make one signal.
_SIGNAL_DELAY_SECONDS = 0.02


class UsageProperties(Info):
    activity: str = Field(description=f"One of {', '.join(Activity)}.")
    reason: str = Field(description="The activity in words; empty if it is free.")
    idle_since: float = Field(description="Seconds since the epoch; 0 unless reserved-but-idle.")
    figures: Annotated[dict[str, Any], Wire("a{sv}")] = Field(
        description="The figures that GetUsage gives; empty while there is no reading."
    )


USAGE = Interface(names.USAGE, model=UsageProperties)


class UsageService:
    def __init__(self, parts: Parts, tree: ObjectTree) -> None:
        self._registry, self._states, self._tree = parts.registry, parts.states, tree
        self._always_sample = parts.config.sharing.always_sample
        # By kind of device: each subscriber's uid, by its name on the bus.
        self._subscribers: dict[str, dict[str, int]] = {kind: {} for kind in parts.states.sources}
        self._last_listing: tuple[list[DeviceState], Encoded] | None = None
        parts.states.observers.append(self._publish)
        tree.on_departure = self._forget
        self._adjust_sampling()

    def properties_of(self, device: DeviceInfo) -> UsageProperties:
        state = self._states.of(device)
        return UsageProperties(
            activity=state.activity,
            reason=state.reason,
            idle_since=state.idle_since or 0,
            figures=_on_the_bus(device, state.figures) if state.figures.time else {},
        )

    async def subscribe(self, call: Call, *named: str) -> None:
        """To the kinds that are named, or else to all."""
        kinds = named or tuple(self._subscribers)
        if not self._subscribers.keys() >= set(kinds):
            raise InvalidInput(f"the kind must be {' or '.join(self._subscribers)}")
        for kind in kinds:
            self._subscribers[kind][call.caller.name] = call.caller.uid
        self._adjust_sampling()
        devices = [each for each in self._registry.in_order() if each.kind in kinds]
        await self._states.read(devices, call.caller.uid)

    def unsubscribe(self, call: Call) -> None:
        self._forget(call.caller.name)

    async def list_usage(self, call: Call) -> Encoded:
        states = await self._read(self._registry.in_order(), call.caller.uid)
        # Callers share the readings, so they can share the encoded reply too.
        if self._last_listing is None or self._last_listing[0] != states:
            by_path = {each.device.path: _on_the_bus(each.device, each.usage) for each in states}
            self._last_listing = states, encode_body("a{oa{sv}}", [by_path])
        return self._last_listing[1]

    async def get_usage(self, call: Call) -> dict[str, Variant]:
        device = self._registry.devices[call.path]
        if states := await self._read([device], call.caller.uid):
            return _on_the_bus(device, states[0].usage)
        raise DeviceLost(f"{device.label} ({device.name}) has gone", "`syncctl list` may say why.")

    async def _read(self, devices: list[DeviceInfo], uid: int) -> list[DeviceState]:
        """Leaves out devices that have gone meanwhile."""
        await self._states.read(devices, uid)
        return list(map(self._states.of, self._registry.with_ids(each.id for each in devices)))

    def _forget(self, name: str) -> None:
        if [uids.pop(name) for uids in self._subscribers.values() if name in uids]:
            self._adjust_sampling()

    def _adjust_sampling(self) -> None:
        wanted = {
            kind: set(uids.values())
            for kind, uids in self._subscribers.items()
            if uids or self._always_sample
        }
        self._states.set_subscribers(wanted)

    def _publish(self, old: DeviceState | None, new: DeviceState) -> None:
        device = new.device
        if old is None:
            return  # It is published with the device.
        # A reading that only confirms the last one wakes nobody. A handheld's may be old, though,
        # so there its time matters.
        if device.kind == Kind.ACCELERATOR and _without_time(old) == _without_time(new):
            self._tree.update_silently(device.path, self.properties_of(device))
        else:
            # A new reading has nothing to wait for, and waiting would wake the daemon again.
            is_new_reading = new.figures.time not in (None, old.figures.time)
            delay = 0 if is_new_reading else _SIGNAL_DELAY_SECONDS
            self._tree.update_soon(device.path, lambda: self.properties_of(device), delay)


def _without_time(state: DeviceState) -> dict[str, object]:
    return vars(state.usage) | {"time": None}


def _on_the_bus(device: DeviceInfo, usage: Usage) -> dict[str, Variant]:
    return {"Kind": variant(str(device.kind)), **to_properties(usage)}
