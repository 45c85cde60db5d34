"""Tunes ResNet-50's forward layers, but for the first, in fp16 and in the 8-bit types.

fp8 has an fp8 result and the `scale` step, and is also timed in cuDNN's graph API, which needs
nvidia-cudnn-frontend. int8 has an i32 result, and takes the 3x3 layers.
"""

import argparse
import statistics
import sys
from dataclasses import replace

from measuring import ROOT, cold_start, convtune

from convtune.core.case import Case
from convtune.core.dtypes import DType
from convtune.core.problem import Direction, Problem
from convtune.formats import read_case, write_case

_CUDNN = "cuDNN's fp8"
TARGETS = {("fp8", _CUDNN): 1.3, ("fp8", "fp16"): 1.4, ("int8", "fp16"): 1.3}


def variants(fp16: Problem) -> dict[str, Problem]:
    fp8 = replace(fp16, x_type=DType.FP8, w_type=DType.FP8, y_type=DType.FP8, epilogue=("scale",))
    int8 = replace(fp16, x_type=DType.I8, w_type=DType.I8, y_type=DType.I32)
    return {"fp16": fp16, "fp8": fp8} | ({"int8": int8} if fp16.taps == 9 else {})


def forward_layers() -> list[Problem]:
    _, *rows = (ROOT / "docs/results/resnet50.tsv").read_text().splitlines()
    problems = (read_case(row.partition("\t")[0]).problem for row in rows)
    return [each for each in problems if each.direction is Direction.FWD][1:]


def print_ratios(rows: list[dict[str, float]], baseline: str) -> None:
    for (fast, slow), target in TARGETS.items():
        ratios = [row[slow] / row[fast] for row in rows if {fast, slow} <= row.keys()]
        if ratios and slow == baseline:
            print(
                f"{fast} over {slow}: {statistics.geometric_mean(ratios):.2f} on {len(ratios)}"
                f" layers, lowest {min(ratios):.2f}, target {target}",
                flush=True,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every so many layers")
    options, tune_flags = parser.parse_known_args()
    from cudnn_graphs import cudnn_times

    layers = [variants(each) for each in forward_layers()[:: options.every]]
    flags = [f"--conv-config={write_case(Case(each))}" for at in layers for each in at.values()]
    with cold_start():
        run = convtune("tune", *flags, *tune_flags)
    ours = {
        read_case(each["conv_config"]).problem: each["best"]["time_us"]
        for each in run.problems
        if each["best"]
    }
    rows = [{name: ours[each] for name, each in at.items() if each in ours} for at in layers]
    # These first, since cuDNN takes minutes to build its plans.
    print_ratios(rows, "fp16")
    cudnn = cudnn_times([layer["fp8"] for layer in layers])
    for layer, times in zip(layers, rows, strict=True):
        times |= {_CUDNN: cudnn[layer["fp8"]]} if layer["fp8"] in cudnn else {}
        print(layer["fp16"], *(f"{name} {us:.1f} us" for name, us in times.items()), sep="  ")
    print_ratios(rows, _CUDNN)
    failures = sum(trial["status"] not in ("pass", "invalid") for trial in run.trials)
    print(f"{run.problems[0]['device']}: {len(run.trials)} configs, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
