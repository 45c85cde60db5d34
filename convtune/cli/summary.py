"""A run's results, for people."""

import statistics

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convtune.formats import write_config
from convtune.result import ProblemResult, Result


def problem_line(result: ProblemResult) -> str:
    if not result.best:
        return f"{result.problem}: nothing validated ({_counts(result)})"
    words = [f"{result.problem}: {_time(result.best.time_us)}"]
    if result.speedup:
        words.append(f"{result.speedup:.2f}x baseline ({_time(result.baseline_us)})")
    words.append(f"{result.best.solver} {write_config(result.best.perf_config)}")
    return f"{', '.join(words)} ({_counts(result)})"


def print_table(result: Result) -> None:
    has_baseline = any(each.baseline_us for each in result.problems)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("problem", overflow="fold")
    for heading in ("time", *(["baseline", "speedup"] if has_baseline else [])):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("config", overflow="fold")
    table.add_column("trials", overflow="fold")
    for each in result.problems:
        best = each.best
        cells = [str(each.problem), _time(best.time_us if best else None)]
        if has_baseline:
            cells += [_time(each.baseline_us), f"{each.speedup:.2f}x" if each.speedup else "-"]
        cells.append(f"{best.solver} {write_config(best.perf_config)}" if best else "-")
        counts = Text(_counts(each), style="red" if each.failures or not best else "green")
        table.add_row(*map(Text, cells), counts)
    Console().print(table)


def closing_line(result: Result) -> str:
    validated = sum(bool(each.best) for each in result.problems)
    words = [
        f"{validated} of {len(result.problems)} problems validated",
        f"{len(result.trials)} configs tried",
        f"{len(result.failures)} failed",
    ]
    if speedups := [each.speedup for each in result.problems if each.speedup]:
        words.append(
            f"{statistics.geometric_mean(speedups):.3f}x baseline (geometric mean of"
            f" {len(speedups)}; lowest {min(speedups):.2f}x)"
        )
    return "; ".join(words)


def _counts(result: ProblemResult) -> str:
    tried = f"{len(result.trials)} tried" if result.trials or not result.best else "stored"
    return f"{tried}, {len(result.failures)} failed" if result.failures else tried


def _time(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:,.2f} us" if time_us < 10_000 else f"{time_us / 1000:,.2f} ms"
