"""The source of accelerators, both real and simulated."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncd.bus import names
from syncd.bus.interfaces import Interface
from syncd.bus.names import ACTIONS
from syncd.daemon.accelerators.probing import Losses, Prober
from syncd.daemon.accelerators.sampling import HUNG_SECONDS, Sampler, VendorSampler
from syncd.daemon.access import Right
from syncd.daemon.registry import HANDHELD_ID_PREFIX
from syncd.daemon.source import Parts, SharedReading, Source, in_background
from syncd.daemon.states import States
from syncd.errors import DriverFailed, InvalidInput, SyncdError
from syncd.models import AcceleratorInfo, DeviceInfo, Kind, Problem
from syncd.opencl.children import MAX_MESSAGE_BYTES
from syncd.opencl.selectors import source_of
from syncd.opencl.usage.simulated import (
    LISTEN_VARIABLE,
    MAX_SIMULATED,
    AcceleratorDescription,
    ReplayedAccelerator,
    SimulationRequest,
)
from syncd.util.documents import describe_invalid


class Accelerators(Source):
    interface = Interface(names.ACCELERATOR, model=AcceleratorInfo, without=DeviceInfo)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        granted_to_all = parts.config.access.anyone_may_reserve_accelerators
        self.right = Right(Kind.ACCELERATOR, ACTIONS[Kind.ACCELERATOR], granted_to_all)
        losses = self._losses = Losses(parts.registry, parts.status)
        self._prober = Prober(
            parts.config.probe, parts.registry, parts.status, losses, parts.runtime
        )
        self._vendors: dict[str, Sampler] = {}
        self._simulation = Simulation(parts, losses, self._publish_problems)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if socket_path := os.environ.get(LISTEN_VARIABLE):
                await stack.enter_async_context(self._simulation.listening(Path(socket_path)))
            stack.push_async_callback(self._stop_sampling)
            async with in_background(self._prober.run(self.parts.started_probes)):
                yield

    async def first_listing(self) -> None:
        await self._prober.first_listing()
        holdings = self.parts.reservations.holdings
        for held, hold in (holdings.by_descriptor | holdings.timed).items():
            if not (held.startswith(HANDHELD_ID_PREFIX) or self.parts.registry.with_id(held)):
                name, user = hold.record.names.get(held, "a card"), hold.holder.user
                message = f"{name} was missing when the daemon started, while {user} held it"
                self._losses.report(held, message)

    async def refresh(self) -> None:
        for sampler in self._samplers.values():
            sampler.errors.clear()
        self._publish_problems()
        await self._prober.refresh()

    def needs_reading(self, device: DeviceInfo) -> bool:
        assert isinstance(device, AcceleratorInfo)
        return device.id in self._simulation.cards or source_of(device) is not None

    def read_if_due(
        self, devices: Sequence[DeviceInfo], uids: Collection[int]
    ) -> Collection[SharedReading]:
        readings = set()
        for card in devices:
            if isinstance(card, AcceleratorInfo) and (sampler := self._sampler_of(card)):
                sampler.read_if_due(card)
                readings.add(sampler.reading)
        return readings

    @property
    def _samplers(self) -> dict[str, Sampler]:
        return {**self._vendors, **self._simulation.cards}

    def _sampler_of(self, card: AcceleratorInfo) -> Sampler | None:
        if card.id in self._simulation.cards or not (source := source_of(card)):
            return self._simulation.cards.get(card.id)
        if source not in self._vendors:
            states, publish = self.parts.states, self._publish_problems
            self._vendors[source] = VendorSampler(source, self._prober, states, publish)
        return self._vendors[source]

    def _publish_problems(self) -> None:
        problems = [
            Problem(kind="usage", source=source, message=message)
            for source, sampler in self._samplers.items()
            for message in (*sampler.complaints, *sampler.errors.values())
        ]
        self.parts.status.set_problems("usage", problems)

    async def _stop_sampling(self) -> None:
        for sampler in self._samplers.values():
            await sampler.stop()


class SimulatedCard(Sampler):
    """Each is read by itself, so that a slow one holds up no other."""

    description: AcceleratorDescription | ReplayedAccelerator
    info: AcceleratorInfo

    def __init__(
        self, states: States, on_complaints: Callable[[], None], unplug: Callable[[str, str], None]
    ) -> None:
        super().__init__(states, on_complaints)
        self._unplug = unplug

    def cards(self) -> list[AcceleratorInfo]:
        return [self.info]

    async def ask(self, cards: Sequence[AcceleratorInfo]) -> dict[str, Any]:
        await asyncio.sleep(min(self.description.reading_seconds, HUNG_SECONDS))
        if self.description.reading_seconds > HUNG_SECONDS:
            raise DriverFailed(f"did not answer within {HUNG_SECONDS:g} s")
        return {self.info.id: self.description.figures()}

    def remove_lost(self, card: AcceleratorInfo, why: str) -> None:
        self._unplug(card.id, why)


class Simulation:
    """Only the demo's daemon listens for the simulator that adds these cards."""

    def __init__(self, parts: Parts, losses: Losses, on_complaints: Callable[[], None]) -> None:
        self._registry, self._states = parts.registry, parts.states
        self._losses, self._on_complaints = losses, on_complaints
        self.cards: dict[str, SimulatedCard] = {}

    @asynccontextmanager
    async def listening(self, path: Path) -> AsyncIterator[None]:
        try:
            server = await asyncio.start_unix_server(
                self._serve, path, start_serving=False, limit=MAX_MESSAGE_BYTES
            )
            path.chmod(0o600)
        except OSError as error:
            raise InvalidInput(f"cannot listen for the simulator on {path}: {error}") from error
        with closing(server):
            await server.start_serving()
            yield

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            refusal = ""
            try:
                self._apply(SimulationRequest.model_validate_json(await reader.readline()))
            except ValidationError as error:
                refusal = describe_invalid(error, AcceleratorDescription)
            except (SyncdError, ValueError) as error:
                refusal = str(error)
            writer.write(json.dumps(refusal).encode() + b"\n")

    def _apply(self, request: SimulationRequest) -> None:
        listed = self._registry.with_id(request.id)
        if request.action in ("add", "replay"):
            if listed:
                raise InvalidInput(f"{request.id} is connected already")
            if len(self.cards) >= MAX_SIMULATED:
                raise InvalidInput(f"at most {MAX_SIMULATED} accelerators can be simulated")
            model = AcceleratorDescription if request.action == "add" else ReplayedAccelerator
            description = model.model_validate(request.fields)
            card = SimulatedCard(self._states, self._on_complaints, self._unplug)
            card.description, self.cards[request.id] = description, card
            card.info = self._registry.add(description.info(request.id))
        elif request.id not in self.cards or not listed:
            raise InvalidInput(f"{request.id} is not a connected, simulated accelerator")
        elif request.action == "change":
            card = self.cards[request.id]
            fields = dict(card.description) | request.fields
            card.description = AcceleratorDescription.model_validate(fields)
            card.info = card.description.info(request.id).model_copy(update={"path": listed.path})
            card.reading.cancel()
            card.reading.make_due_in(0)
            self._registry.replace(card.info)
        else:
            self._unplug(request.id, "the simulator unplugged it")

    def _unplug(self, device_id: str, why: str) -> None:
        card = self.cards.pop(device_id)
        card.reading.cancel()
        self._losses.remove(card.info, why)
        self._on_complaints()
