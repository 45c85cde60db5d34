"""The launches of one plan."""

from functools import partial
from itertools import groupby
from typing import Any

from convtune.core.launches import Kernel, Launch
from convtune.core.problem import Role, Tensor
from convtune.core.target import Target
from convtune.solvers.depthwise import estimates, kernels
from convtune.solvers.depthwise.constants import (
    Channels,
    Filter,
    Image,
    Pairs,
    PassAxis,
    Products,
    Run,
    Walk,
)
from convtune.solvers.depthwise.plan import MANY_TAPS, Plan
from convtune.solvers.depthwise.stencil import step_links
from convtune.solvers.igemm.indexing import VECTOR_BYTES
from convtune.solvers.igemm.repair import ALARMS, with_repair
from convtune.solvers.igemm.statistics import with_statistics
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.arithmetic import ceil_div
from convtune.solvers.shared.card import can_overlap_launches, dot_precision, ranked_as
from convtune.solvers.shared.epilogue import Epilogue, with_epilogue
from convtune.solvers.shared.repack import Pointers, with_copies

_FEWEST_CHANNELS, _FEWEST_TAPS = 16, 4
"""With fewer in a block, taps are simply gathered."""


def build_kernel(plan: Plan, target: Target) -> Kernel:
    if plan.is_weights:
        source = kernels.filter_gradient
    else:
        source = kernels.rolling_rows if plan.rolling else kernels.row_by_row
    return launches_of(plan, target, source, _products(plan, target))


def launches_of(
    plan: Plan, target: Target, source: Any, products: tuple[Any, ...], **options: int
) -> Kernel:
    main = partial(_launch, plan, target, source, products, options)
    kernel = with_copies(plan.problem, target, main, {}, plan.splits)
    if plan.makes_false_nans:
        kernel = with_repair(kernel, plan.problem, target)
    return with_statistics(kernel, plan.problem, target)


def _launch(
    plan: Plan,
    target: Target,
    source: Any,
    products: tuple[Any, ...],
    options: dict[str, int],
    pointers: Pointers,
) -> Launch:
    walk = _walk(plan, target)
    launch = Launch(
        source,
        arguments={
            "sources": pointers[plan.source],
            "weights": pointers["w"],
            "targets": pointers[plan.target],
        },
        grid=(plan.programs,),
        constants={
            "source": _image(plan, plan.source),
            "target": _image(plan, plan.target),
            "filter": _filter(plan, target),
            "walk": walk,
            "products": products,
        },
        options={"num_warps": plan.warps, "num_stages": 1, "launch_pdl": walk.overlaps, **options},
    )
    if not plan.is_weights:
        launch = with_epilogue(launch, Epilogue.of(plan.problem), pointers)
    if plan.rolling and not plan.is_weights:
        launch = with_optional(launch, ALARMS, plan.makes_false_nans)
    return launch


def _channels(plan: Plan, role: Role) -> Channels:
    tensor = plan.problem.tensor(role)
    multiplier = 1 if plan.uses_dot or role == plan.target else plan.problem.group_out_channels
    group_size, group_stride = tensor.size("C"), tensor.stride("G")
    return Channels(
        lanes=plan.lanes(role),
        dots=plan.dots,
        per_dot=plan.block_channels(role) // plan.dots,
        total=plan.total_channels(role),
        fold=plan.fold,
        lanes_per_channel=multiplier if role == "x" else 1,
        channels_per_lane=multiplier if role == "y" else 1,
        group_size=group_size,
        group_stride=group_stride,
        stride=tensor.stride("C") if group_size > 1 else group_stride,
    )


def _image(plan: Plan, role: Role) -> Image:
    tensor, step, columns = plan.problem.tensor(role), plan.step, plan.tile_columns
    is_source = role == plan.source
    row_advance = step.advance if is_source else step.targets
    return Image(
        channels=_channels(plan, role),
        depth=tensor.size("D"),
        height=tensor.size("H"),
        width=tensor.size("W"),
        batch_stride=tensor.stride("N"),
        depth_stride=tensor.stride("D"),
        row_stride=tensor.stride("H"),
        column_stride=tensor.stride("W"),
        patch_rows=step.step_sources if is_source else tuple(range(step.targets)),
        patch_columns=columns.sources if is_source else tuple(range(columns.targets)),
        first_row=step.sources[0] if is_source else 0,
        band_height=(plan.band_steps - 1) * row_advance + (step.span if is_source else row_advance),
        row_advance=row_advance,
        column_advance=plan.columns.advance if is_source else plan.columns.targets,
    )


def _filter(plan: Plan, target: Target) -> Filter:
    w = plan.problem.w
    depth, height = (
        PassAxis.of(axis, w.stride(letter))
        for letter, axis in zip("DH", plan.problem.axes_3d, strict=False)
    )
    held_rows = height.taps if plan.rolling else 1
    held_offsets = tuple(
        row * w.stride("H") + column * w.stride("W")
        for row in range(held_rows)
        for column in range(plan.held_columns)
    )
    in_a_row = held_offsets == tuple(range(plan.held_taps))
    vector, tap_block = _tap_access(plan, ranked_as(target)) if in_a_row else (1, 1)
    target_letter = "C" if plan.is_backward else "N"
    return Filter(
        held_offsets=held_offsets,
        depth=depth,
        height=height._replace(taps=1, pad=0) if plan.rolling else height,
        passes=plan.passes,
        is_backward=plan.is_backward,
        group_stride=w.stride("G"),
        source_stride=w.stride("N" if plan.is_backward else "C"),
        target_stride=w.stride(target_letter),
        numel=w.numel,
        vector=vector,
        tap_block=tap_block,
        # Triton lays threads along this axis. Dots along the other would meet bank conflicts.
        dot_axis=int(w.stride(target_letter) == 1 and w.size(target_letter) % 2 == 0),
    )


def _tap_access(plan: Plan, card: Target) -> tuple[int, int]:
    """`Filter.vector` and `Filter.tap_block`, where the held taps are neighbours in memory."""
    problem, has_many = plan.problem, plan.held_taps >= MANY_TAPS
    if plan.uses_dot or plan.block_c < _FEWEST_CHANNELS or plan.held_taps < _FEWEST_TAPS:
        return 1, 1
    if plan.is_weights:
        return 1, 8 if has_many else 4
    elements = int(estimates.elements_per_thread(plan, card))
    vector = min(elements, VECTOR_BYTES // problem.w_type.itemsize)
    is_one_run = problem.group_out_channels == 1 and problem.w.stride("G") == plan.held_taps
    # Taps in any other layout would impose it on the tiles that come from Triton's pipeline.
    is_wanted = vector > 1 and (plan.pipeline_stages > 1 or not has_many)
    if is_wanted and plan.rolling and is_one_run and problem.groups % vector == 0:
        return vector, 1
    return 1, 8 if has_many else 1


def _walk(plan: Plan, target: Target) -> Walk:
    problem = plan.problem
    return Walk(
        block=plan.block_p,
        positions=plan.positions,
        strips=plan.strips,
        bands=plan.bands,
        depth=problem.tensor(plan.target).size("D"),
        channel_blocks=plan.channel_blocks,
        band_steps=plan.band_steps,
        first_step=plan.first_step,
        steps=plan.steps,
        prefetch=plan.prefetches,
        pipeline_stages=plan.pipeline_stages,
        wide=any(_reach(plan, tensor) >= 2**31 for tensor in (problem.x, problem.w, problem.y)),
        overlaps=can_overlap_launches(target),
    )


def _reach(plan: Plan, tensor: Tensor) -> int:
    """A limit on offsets. A strip's corner may lie in the padding, and a tile overhang the end."""
    width = plan.problem.axes[-1]
    padding = width.pad_before + width.pad_after + width.window
    return tensor.numel + padding * tensor.stride("W") + plan.block_p * plan.block_c


def _products(plan: Plan, target: Target) -> Products:
    step, first_step, end_step = plan.step, 0, plan.steps
    if plan.bands == 1:
        first_step = -step.sources[0] // step.advance
        rows = plan.problem.tensor(plan.source).size("H")
        end_step = ceil_div(rows - step.sources[0], step.advance)
    return Products(
        pairs=pairs_of(plan),
        runs=_runs(plan) if plan.skips else (),
        unskipped=0 if plan.is_weights else 1,
        first_step=first_step,
        end_step=end_step,
        uses_dot=plan.uses_dot,
        dots=plan.dots,
        precision=dot_precision(plan.problem, target),
    )


def _runs(plan: Plan) -> tuple[Run, ...]:
    step = plan.step
    if plan.is_weights:
        ages = [step.age(link) for link in step.links for _ in range(plan.problem.axes[-1].filter)]
    else:
        oldest_first = reversed(range(step.lifetime))
        ages = [age for age in oldest_first for _ in range(plan.finished_per_step)]
    runs = []
    for age, members in groupby(range(len(ages)), ages.__getitem__):
        places = list(members)
        runs.append(Run(places[0], places[-1] + 1, age))
    return tuple(runs)


def pairs_of(plan: Plan) -> Pairs:
    links = step_links(plan.step, plan.tile_columns, plan.held_columns)
    if plan.is_weights:
        return tuple(
            tuple((link.source, link.target) for link in links if link.tap == tap)
            for tap in range(plan.held_taps)
        )
    return tuple(
        tuple((link.source, link.tap) for link in links if link.target == target)
        for target in range(plan.live_targets)
    )
