"""Fused layers against cuDNN's graph API, for `models layers`. It needs nvidia-cudnn-frontend."""

import itertools
import statistics

from cudnn_graphs import cudnn_times
from training_step import Report

import convtune

TARGET = 1.3
LAYERS = [
    # Batch, channels in and out, side, filter.
    (32, 64, 256, 56, 1),
    (32, 256, 1024, 14, 1),
    (32, 1024, 256, 14, 1),
    (32, 64, 64, 56, 3),
    (32, 256, 256, 14, 3),
    (128, 128, 128, 28, 3),
    (1, 256, 256, 14, 3),
    (8, 256, 256, 64, 3),
]
EPILOGUES = ["bias,relu", "bias,add,relu", "bias,silu", "stats"]


def compare_layers(report: Report, max_trials: int | None) -> None:
    texts = [
        f"convfp16 -n {n} -c {c} -k {k} -H {side} -W {side} -y {taps} -x {taps} -p {taps // 2}"
        f" -q {taps // 2} -F 1 -I NHWC -f NHWC -O NHWC --epilogue {epilogue}"
        for (n, c, k, side, taps), epilogue in itertools.product(LAYERS, EPILOGUES)
    ]
    results = convtune.tune(texts, max_trials=max_trials).problems
    cudnn, speedups = cudnn_times([result.problem for result in results]), []
    for result in results:
        theirs = cudnn.get(result.problem)
        ours = result.best and result.best.time_us
        report.add(str(result.problem), cudnn_us=theirs, ours_us=ours)
        speedups += [theirs / ours] if theirs and ours else []
    mean = statistics.geometric_mean(speedups)
    report.add("layers", compared=len(speedups), speedup=mean, target=TARGET, met=mean >= TARGET)
