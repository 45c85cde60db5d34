"""Finds out which solvers and toolchains this machine has now, to tell what is stale."""

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from convtune.drivers.devices import Device, open_driver, why_no_gpu
from convtune.errors import UnavailableError
from convtune.messages import Notes
from convtune.results.staleness import Present
from convtune.settings import Settings
from convtune.solvers.registry import Registry
from convtune.target import DeviceKind, Target
from convtune.tuning.bench import Bench


def loaded_solvers(settings: Settings) -> Present:
    registry = Registry(settings.plugin, warn=Notes(settings).warn)
    return Present({solver.name: solver.source_digest for solver in registry})


def this_machine(settings: Settings, labels: Collection[str]) -> Present:
    """`labels` name the devices of interest. Asking a GPU takes seconds, so that comes last."""
    toolchains: dict[str, str] = {}
    for target in _targets(settings):
        # A CPU's label goes on to give the number of threads.
        theirs = (each for each in labels if target.name in (each, each.rpartition(", ")[0]))
        toolchains |= dict.fromkeys(theirs, target.toolchain)
        if len(toolchains) == len(labels):
            break
    return replace(loaded_solvers(settings), toolchains=toolchains)


def _targets(settings: Settings) -> Iterator[Target]:
    for kind in DeviceKind.CPU, DeviceKind.INTERPRETER:
        with suppress(UnavailableError):
            yield open_driver(Device(kind)).target
    if not why_no_gpu():
        with (
            suppress(UnavailableError, RuntimeError),
            closing(Bench(Device(DeviceKind.GPU), settings)) as bench,
        ):
            yield bench.target
