"""A solver with a real race, for the validator to catch. Do not build on its kernel.

The kernel is ordinary Triton, and right in the interpreter. Compiled by Triton 3.6.0 for Hopper,
a few of its configs give wrong results on some launches, by too little for a loose tolerance:

    convtune tune --plugin examples/tma_race.py --solver tma_race --workload examples/tma_race.txt

It is also a complete example of a `convtune.Solver`.
"""

import triton
import triton.language as tl

import convtune
from convtune import Config, Kernel, Launch, Problem, Target, TensorMap

CHANNELS_PER_STEP = 64


@triton.jit
def convolve_boxes(
    x_boxes: tl.tensor_descriptor,
    w_boxes: tl.tensor_descriptor,
    y_boxes: tl.tensor_descriptor,
    tiles: tl.constexpr,
    boxes_per_side: tl.constexpr,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    filter_side: tl.constexpr,
    padding: tl.constexpr,
) -> None:
    """Each tile is a box of images x rows x columns, which TMA pads with zeros at the borders."""
    images: tl.constexpr = x_boxes.block_shape[0]
    side: tl.constexpr = x_boxes.block_shape[1]
    block_k: tl.constexpr = x_boxes.block_shape[3]
    block_n: tl.constexpr = y_boxes.block_shape[3]
    pixels: tl.constexpr = images * side * side
    steps_per_tap: tl.constexpr = in_channels // block_k
    filter_blocks: tl.constexpr = out_channels // block_n

    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0)):
        first_filter = tile % filter_blocks * block_n
        left = tile // filter_blocks % boxes_per_side * side
        top = tile // (filter_blocks * boxes_per_side) % boxes_per_side * side
        image = tile // (filter_blocks * boxes_per_side * boxes_per_side) * images
        total = tl.zeros((pixels, block_n), tl.float32)
        for step in range(filter_side * filter_side * steps_per_tap):
            tap_row = step // (steps_per_tap * filter_side)
            tap_column = step // steps_per_tap % filter_side
            channel = step % steps_per_tap * block_k
            corner = [image, top + tap_row - padding, left + tap_column - padding, channel]
            # The race needs this reshape between the load and the dot.
            inputs = x_boxes.load(corner).reshape(pixels, block_k)
            weights = w_boxes.load([first_filter, step * block_k])
            total = tl.dot(inputs, weights.T, total)
        result = total.to(tl.float16).reshape(images, side, side, block_n)
        y_boxes.store([image, top, left, first_filter], result)


class TmaRace(convtune.Solver):
    name = "tma_race"
    devices = ("gpu", "interpreter")
    space = {  # noqa: RUF012
        "images": (32, 2),
        "side": (2, 8),
        "block_n": (64, 128, 256),
        "warps": (4, 8),
        "stages": (2, 3),
    }

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        rows, columns = problem.axes[-2:]
        if problem.direction != "fwd" or problem.x_type != "fp16" or problem.groups > 1:
            return "it takes only forward fp16 problems without groups"
        if (problem.x_layout, problem.w_layout, problem.y_layout) != ("NHWGC", "GNHWC", "NHWGC"):
            return "it takes only 2-D NHWC problems"
        if rows != columns or (rows.stride, rows.dilation) != (1, 1):
            return "it takes only square problems without stride or dilation"
        if problem.in_channels % CHANNELS_PER_STEP or problem.out_channels % 64:
            return "it needs channels in multiples of 64"
        return None

    def why_invalid(self, problem: Problem, config: Config, target: Target) -> str | None:
        if config["images"] * config["side"] ** 2 != 128:
            return "a box must hold 128 pixels"
        if problem.out_channels % config["block_n"]:
            return "block_n must divide the output channels"
        if (config["block_n"], config["warps"]) == (256, 4):
            return "the accumulator does not fit in the registers of 4 warps"
        return None

    def kernel(self, problem: Problem, config: Config, target: Target) -> Kernel:
        images, side, block_n = config["images"], config["side"], config["block_n"]
        axis = problem.axes[0]
        boxes_per_side = triton.cdiv(axis.out, side)
        boxes = triton.cdiv(problem.batch, images) * boxes_per_side**2
        tiles = boxes * (problem.out_channels // block_n)
        filter_shape = (problem.out_channels, problem.reduction_length)
        launch = Launch(
            convolve_boxes,
            arguments={
                "x_boxes": pixel_boxes(problem, "x", (images, side, side, CHANNELS_PER_STEP)),
                "w_boxes": TensorMap(
                    "w",
                    problem.w_type,
                    filter_shape,
                    strides=(problem.reduction_length, 1),
                    box=(block_n, CHANNELS_PER_STEP),
                ),
                "y_boxes": pixel_boxes(problem, "y", (images, side, side, block_n)),
            },
            grid=(tiles,),
            constants={
                "tiles": tiles,
                "boxes_per_side": boxes_per_side,
                "in_channels": problem.in_channels,
                "out_channels": problem.out_channels,
                "filter_side": axis.filter,
                "padding": axis.pad_before,
            },
            options={"num_warps": config["warps"], "num_stages": config["stages"]},
        )
        return Kernel([launch])


def pixel_boxes(problem: Problem, name: str, box: tuple[int, ...]) -> TensorMap:
    tensor = problem.x if name == "x" else problem.y
    shape = tuple(tensor.size(letter) for letter in "NHWC")
    strides = tuple(tensor.stride(letter) for letter in "NHWC")
    return TensorMap(name, tensor.dtype, shape, strides, box)
