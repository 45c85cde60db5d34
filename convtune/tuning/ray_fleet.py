"""The devices of a Ray cluster: an actor for each GPU, or for each node's CPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import cast

from convtune.drivers.devices import Device
from convtune.errors import InputError, UnavailableError
from convtune.settings import Settings
from convtune.target import DeviceKind
from convtune.tuning import ray_connection
from convtune.tuning.bench import Bench
from convtune.tuning.context import Context
from convtune.tuning.fleet import Fleet
from convtune.tuning.ray_host import Host
from convtune.tuning.ray_parcel import Parcel

_MOST_DEFAULT_JOBS = 32


@dataclass(frozen=True)
class _Node:
    identity: str
    name: str
    cores: int
    gpus: int


class RayFleet(Fleet):
    def __init__(self, context: Context, address: str) -> None:
        super().__init__(context)
        ray_connection.endpoint(address)
        if ":" in context.settings.device:
            raise InputError("with --ray, Ray chooses the cards: say --device gpu, with no number")
        self._address = address
        self._cleanup = ExitStack()
        self._why_unreachable: str | None = None

    def why_no_gpu(self, problems: int) -> str | None:
        return None if any(node.gpus for node in self._nodes) else "the Ray cluster has no GPU"

    def close(self) -> None:
        with self._cleanup:
            super().close()

    @functools.cached_property
    def _nodes(self) -> list[_Node]:
        try:
            if not self._why_unreachable:
                self._cleanup.callback(ray_connection.join(self._address))
                return list(_living_nodes())
        except UnavailableError as reason:
            self._why_unreachable = str(reason)
        raise UnavailableError(self._why_unreachable)

    def _open_more(self, kind: DeviceKind, problems: int) -> None:
        openers: dict[str, Callable[[], Bench]] = {}
        for node in self._nodes:
            # Two benches on one CPU would disturb each other's timings.
            for index in range(node.gpus if kind is DeviceKind.GPU else min(node.cores, 1)):
                name = f"{Device(kind, index)} on {node.name}"
                openers[name] = functools.partial(self._start, node, kind, self._parcels)
        self._refusals.setdefault(kind, f"no node of the Ray cluster offers a {kind}")
        names = list(openers)
        # Devices beyond the number of problems stay free for others, unless one fails to open.
        while names and (missing := problems - len(self.opened(kind))) > 0:
            self._open(kind, {name: openers[name] for name in names[:missing]})
            del names[:missing]

    def _start(self, node: _Node, kind: DeviceKind, parcels: list[Parcel]) -> Bench:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from convtune.tuning.ray_bench import RayBench

        settings, is_gpu = self._context.settings, kind is DeviceKind.GPU
        spare_cores = node.cores // node.gpus - 1 if is_gpu else node.cores
        jobs = settings.jobs or max(1, min(spare_cores, _MOST_DEFAULT_JOBS))
        actors = ray.remote(Host).options(
            num_cpus=0 if is_gpu else min(settings.threads, node.cores),
            num_gpus=int(is_gpu),
            max_concurrency=2,  # So that `close` can interrupt a launch.
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.identity, soft=False),
        )
        # Ray shows an actor its own card alone, so that is always number 0.
        bench = RayBench(actors.remote(), Device(kind, 0, settings.threads))
        self._cleanup.callback(bench.close)
        bench.open(_for_node(settings, jobs), parcels)
        return cast(Bench, bench)

    @functools.cached_property
    def _parcels(self) -> list[Parcel]:
        registry = self._context.chooser.registry
        parcels = []
        for solver in registry:
            # One that cannot be sent says so when it is used, as it does without Ray.
            with suppress(InputError, OSError):
                parcels.append(Parcel.of(solver, registry.handle(solver)))
        return [parcel for parcel in parcels if parcel.files]


def _for_node(settings: Settings, jobs: int) -> Settings:
    """An actor has another working folder."""
    keep_temps, ir = (path and path.absolute() for path in (settings.keep_temps, settings.ir))
    return replace(settings, jobs=jobs, keep_temps=keep_temps, ir=ir)


def _living_nodes() -> Iterator[_Node]:
    import ray

    for node in ray.nodes():
        if node["Alive"]:
            name = f"node {node['NodeID'][:8]} at {node['NodeManagerAddress']}"
            cores, gpus = (int(node["Resources"].get(each, 0)) for each in ("CPU", "GPU"))
            yield _Node(node["NodeID"], name, cores, gpus)
