"""The default search: its time from an empty cache and database, its time after a comment has been
added to every file of the solvers, and the speed that it loses to a wider search.

Other flags, such as `--search exhaustive`, set the wider search in place of `--max-trials 18`.
"""

import argparse
import compileall
import contextlib
import shutil
import statistics
from pathlib import Path

from measuring import ROOT, WORKLOADS, Run, cold_start, convtune


def report(name: str, run: Run) -> None:
    failures = sum(trial["status"] not in ("pass", "invalid") for trial in run.trials)
    counts = f"{len(run.problems)} problems, {len(run.trials)} configs tried, {failures} failed"
    print(f"{name}: {run.seconds:.1f} s on {run.problems[0]['device']}; {counts}", flush=True)


def report_loss(quick: Run, wider: Run) -> None:
    """The wider search went on from the quick one, and timed the two winners in turns."""
    ratios = [
        1 if ours["conv_config"] == theirs["conv_config"] else ours["time_us"] / theirs["time_us"]
        for ours, theirs in zip(
            *([each["best"] for each in run.problems] for run in (quick, wider)), strict=True
        )
    ]
    mean = statistics.geometric_mean(ratios)
    print(f"speed lost to it: {mean - 1:.2%} as a geometric mean, at most {max(ratios) - 1:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", type=Path, default=WORKLOADS / "resnet50.txt")
    options, wider_flags = parser.parse_known_args()
    tune = ["tune", "--workload", options.workload.resolve()]

    with cold_start() as home:
        installed = shutil.copytree(ROOT / "convtune", home / "source/convtune")
        compileall.compile_dir(installed, quiet=1)
        with contextlib.chdir(installed.parent):
            report("cold", quick := convtune(*tune))
            for path in (installed / "solvers").rglob("*.py"):
                path.write_text("# An edit.\n" + path.read_text())
            report("after the edit", convtune(*tune))
            report("a wider search", wider := convtune(*tune, *wider_flags or ["--max-trials=18"]))
    report_loss(quick, wider)


if __name__ == "__main__":
    main()
