"""Whether any process grows over 680 distinct small problems on the CPU, 2 configs of each."""

import argparse
import itertools

from measuring import cold_start, convtune

_FORWARD_NHWC = "-F 1 -I NHWC -f NHWC -O NHWC"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=680)
    sizes = itertools.product(range(4, 38), range(1, 11), (8, 16))
    lines = [
        f"conv -n 1 -c {channels} -H {side} -W 8 -k {filters} -y 1 -x 1 {_FORWARD_NHWC}"
        for side, channels, filters in itertools.islice(sizes, parser.parse_args().problems)
    ]
    with cold_start() as home:
        (home / "small.txt").write_text("\n".join(lines))
        run = convtune(
            "tune", "--workload", home / "small.txt", "--device", "cpu", "--max-trials", 2
        )
    print(f"{len(run.problems)} problems, {len(run.trials)} configs, {run.seconds:.0f} s")
    print(run.memory_report())


if __name__ == "__main__":
    main()
