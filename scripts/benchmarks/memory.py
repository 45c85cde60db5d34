"""Whether any process grows from problem to problem.

By default it tunes 680 distinct small problems on the CPU, 2 configs of each.
"""

import argparse
import itertools
from pathlib import Path

from measuring import cold_start, convtune

_FORWARD_NHWC = "-F 1 -I NHWC -f NHWC -O NHWC"


def write_small_problems(path: Path) -> Path:
    sizes = itertools.product(range(4, 38), range(1, 11), (8, 16))
    lines = (
        f"conv -n 1 -c {channels} -H {side} -W 8 -k {filters} -y 1 -x 1 {_FORWARD_NHWC}"
        for side, channels, filters in sizes
    )
    path.write_text("\n".join(lines))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", help="give this file the default tuning, on the GPU, instead")
    workload = parser.parse_args().workload
    with cold_start() as home:
        if workload:
            run = convtune("tune", "--workload", workload, "--device", "gpu")
        else:
            small = write_small_problems(home / "small.txt")
            run = convtune("tune", "--workload", small, "--device", "cpu", "--max-trials", 2)
    print(f"{len(run.problems)} problems, {len(run.trials)} configs, {run.seconds:.0f} s")
    print(run.memory_report())


if __name__ == "__main__":
    main()
