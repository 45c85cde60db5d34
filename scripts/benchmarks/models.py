"""Whole models under torch.compile, in its default mode and with convtune's back end.

They run in fp16 and channels last, with and without a CUDA graph. Each PART takes under
10 minutes. Exits 1 if a target is missed.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import cold_start
from torch import nn
from training_step import (
    MAX_ERROR_RATIO,
    MIN_ERROR,
    Report,
    Step,
    Trainer,
    median_ms,
    report_match,
    synchronize,
)

import convtune.torch


class Row(NamedTuple):
    model: str
    batch: int = 32
    target: float = 1.0
    """For the speed-up in a CUDA graph."""
    trains: bool = False


PARTS = {
    "resnet50": [Row("resnet50", 32, 1.5), Row("resnet50", 1, 1.5)],
    "mobilenet_v2": [Row("mobilenet_v2", 64, 1.5)],
    "unet": [Row("unet", 8, 1.3)],
    "convnext_tiny": [Row("convnext_tiny", 64, 1.2)],
    "training": [Row("resnet50", 128, 1.2, trains=True)],
    "others-1": [Row("vgg16_bn"), Row("resnet18"), Row("resnext50_32x4d")],
    "others-2": [Row("mnasnet1_0"), Row("mobilenet_v3_large")],
    "others-3": [Row("googlenet")],
}
OTHERS_TARGET = 1.2
MAX_COMPILE_SECONDS = 90
"""For ResNet-50 inference, on 16 cores."""
CHECKED_IMAGES, CALLS_PER_ROUND, STEPS_PER_ROUND = 8, 20, 4


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_two_layers, (3, *widths[:-1]), widths))
        narrower = widths[-2::-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in narrower)
        self.merge = nn.ModuleList(_two_layers(2 * each, each) for each in narrower)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, images: torch.Tensor) -> Any:
        skips = [self.down[0](images)]
        for layers in self.down[1:]:
            skips.append(layers(nn.functional.max_pool2d(skips[-1], 2)))
        hidden = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            hidden = merge(torch.cat([skips.pop(), up(hidden)], 1))
        return self.head(hidden)


def _two_layers(inputs: int, outputs: int) -> nn.Module:
    first, second = (nn.Conv2d(each, outputs, 3, padding=1) for each in (inputs, outputs))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def build(row: Row, device: str) -> tuple[nn.Module, torch.Tensor]:
    """In fp32, with batch norm's statistics those of its own activations, as after training."""
    torch.manual_seed(0)
    if device == "cpu":
        layers = [nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        model, side = nn.Sequential(*layers, nn.Linear(128, 1000)), 8
    elif row.model == "unet":
        model, side = UNet(), 256
    else:
        import torchvision

        model, side = torchvision.models.get_model(row.model, weights=None), 224
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(max(row.batch, CHECKED_IMAGES), 3, side, side, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = layer.momentum if row.trains else 1.0
            if name.endswith(".bn3"):  # At 1, a residual network amplifies every rounding.
                nn.init.constant_(layer.weight, 0.2)
    if not row.trains:
        with torch.no_grad():
            model(images[:CHECKED_IMAGES])
    return model.train(row.trains), images[: row.batch].clone()


def graphed(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    replay: Step = graph.replay
    return replay


class Comparison:
    """One row. Ours goes first, so that a run which is cut short has said the most."""

    def __init__(self, row: Row, arguments: argparse.Namespace, report: Report) -> None:
        self._row, self._arguments, self._report = row, arguments, report
        self._on_gpu = not arguments.cpu
        model = row.model if self._on_gpu else "tiny"
        self._name = f"{model}_{'training_' if row.trains else ''}{row.batch}"
        self._options = {"max_trials": arguments.max_trials}

    def run(self) -> float:
        """Gives the speed-up, in a CUDA graph where there is one."""
        torch.compiler.reset()
        convtune.torch.refresh()
        torch.backends.cudnn.benchmark = False
        model, images = build(self._row, "cuda" if self._on_gpu else "cpu")
        with torch.set_grad_enabled(self._row.trains):
            (self._training if self._row.trains else self._inference)(model, images)
        figure = "graphed" if self._on_gpu else "compiled"
        return float(self._report.figures[f"{self._name}_{figure}"]["speedup"])

    def _inference(self, model: nn.Module, images: torch.Tensor) -> None:
        if self._on_gpu:
            model, images = model.half(), images.half()
        exact = copy.deepcopy(model).double()(images[:CHECKED_IMAGES].double())
        errors, steps = {}, {}
        for side, compiled in self._compiled(model).items():
            steps[side] = lambda compiled=compiled: compiled(images)
            output = self._first_call(side, steps[side])[:CHECKED_IMAGES]
            errors[side] = float((output - exact).norm() / exact.norm())
            self._add(f"{side}_error", against_float64=errors[side])
        is_near = errors["ours"] <= MAX_ERROR_RATIO * max(errors["torch"], MIN_ERROR)
        self._add("match", met=is_near)
        self._time_compiled(steps, lambda side: graphed(steps[side]), CALLS_PER_ROUND)
        if self._arguments.eager:
            ours = convtune.torch.optimize(copy.deepcopy(model), images, **self._options)
            eager = {"torch": lambda: model(images), "ours": lambda: ours(images)}
            self._time("eager", eager, CALLS_PER_ROUND)

    def _training(self, model: nn.Module, images: torch.Tensor) -> None:
        labels = torch.randint(1000, (len(images),), device=images.device)
        exact = Trainer(copy.deepcopy(model).double(), images.double(), labels, is_half=False)
        exact.step()
        sides = {
            side: Trainer(compiled, images, labels, self._on_gpu)
            for side, compiled in self._compiled(model).items()
        }
        for side, trainer in sides.items():
            self._first_call(side, trainer.step)
        report_match(self._report, f"{self._name}_match", sides, exact)
        steps = {side: trainer.step for side, trainer in sides.items()}
        self._time_compiled(steps, lambda side: sides[side].graphed_step(), STEPS_PER_ROUND)
        if self._arguments.eager:
            eager = {s: Trainer(copy.deepcopy(model), images, labels, self._on_gpu) for s in sides}
            with eager["ours"].autocast():
                convtune.torch.optimize(eager["ours"].model, images, **self._options)
            self._time("eager", {side: each.step for side, each in eager.items()}, STEPS_PER_ROUND)

    def _compiled(self, model: nn.Module) -> dict[str, Any]:
        torch.backends.cudnn.benchmark = True
        if self._on_gpu:
            torch.backends.cudnn.benchmark_limit = 0
        backends = {"ours": {"backend": "convtune", "options": dict(self._options)}, "torch": {}}
        return {
            side: torch.compile(copy.deepcopy(model), dynamic=False, **backend)
            for side, backend in backends.items()
        }

    def _first_call(self, side: str, step: Step) -> Any:
        start = time.perf_counter()
        output = step()
        synchronize()
        seconds = time.perf_counter() - start
        has_target = self._on_gpu and side == "ours" and self._row in PARTS["resnet50"][:1]
        verdict = {"met": seconds <= MAX_COMPILE_SECONDS} if has_target else {}
        self._add(f"{side}_first_compile", seconds=seconds, **verdict)
        if side == "ours":
            choices = convtune.torch.choices()
            print(*choices, sep="\n")
            ours = [each for each in choices if each.solver]
            self._add(
                "problems",
                all=len(choices),
                ours=len(ours),
                fused_and_ours=sum(bool(each.problem.epilogue) for each in ours),
                calls=sum(each.calls for each in choices),
                calls_of_ours=sum(each.calls for each in ours),
            )
        return output

    def _time_compiled(
        self, steps: Mapping[str, Step], capture: Callable[[str], Step], count: int
    ) -> None:
        self._time("compiled", steps, count)
        if self._on_gpu:
            self._time("graphed", {side: capture(side) for side in steps}, count, self._row.target)

    def _time(self, figure: str, steps: Mapping[str, Step], count: int, target: float = 1) -> None:
        ms = median_ms(steps, count)
        self._report.add_times(f"{self._name}_{figure}", ms, target if self._on_gpu else None)

    def _add(self, figure: str, **values: Any) -> None:
        self._report.add(f"{self._name}_{figure}", **values)


def rows_of(part: str, batch: int | None) -> list[Row]:
    rows = PARTS.get(part, [Row(part)])
    if batch is None:
        return rows
    return [row for row in rows if row.batch == batch] or list(
        dict.fromkeys(Row(row.model, batch, trains=row.trains) for row in rows)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join(PARTS)}, layers (against cuDNN's graph API), or a torchvision model"
    parser.add_argument("parts", nargs="+", metavar="PART", help=names)
    parser.add_argument("--batch", type=int, help="only this batch size")
    parser.add_argument("--max-trials", type=int, help="for each problem that needs tuning")
    parser.add_argument("--eager", action="store_true", help="also time `optimize` against eager")
    parser.add_argument("--folder", type=Path, help="keep the database and the caches here")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--cpu", action="store_true", help="try this script on a tiny fp32 model")
    arguments = parser.parse_args()
    if not (arguments.cpu or torch.cuda.is_available()):
        parser.error("there is no GPU; --cpu tries the script without one")
    if arguments.cpu and "layers" in arguments.parts:
        parser.error("layers needs a GPU")

    report = Report(arguments.json)
    device = "cpu" if arguments.cpu else torch.cuda.get_device_name()
    report.add("setup", device=device, torch=torch.__version__, cores=len(os.sched_getaffinity(0)))
    others = []
    with cold_start(arguments.folder) as home:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(home.resolve() / "inductor")
        for part in arguments.parts:
            if part == "layers":
                from fused_layers import compare_layers

                compare_layers(report, arguments.max_trials)
                continue
            speedups = [
                Comparison(r, arguments, report).run() for r in rows_of(part, arguments.batch)
            ]
            others += speedups if part.startswith("others") or part not in PARTS else []
    if len(others) > 1:
        mean = statistics.geometric_mean(others)
        verdict = {} if arguments.cpu else {"target": OTHERS_TARGET, "met": mean >= OTHERS_TARGET}
        report.add("others", geometric_mean=mean, **verdict)
    return 0 if all(each.get("met", True) for each in report.figures.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
