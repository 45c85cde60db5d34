import re

import pytest

from tests.support.command import LOG_ON, ROOT, SMALL, convtune

PLUGIN = ("--plugin", ROOT / "tests" / "support" / "shrinkable_kernels.py")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """One run's text and JSON Lines logs. Of its four configs, those with unroll=4 fail."""
    folder = tmp_path_factory.mktemp("logs")
    flags = ["--solver", "drops_tail", "--db", folder / "db", "--log-file", folder / "log.jsonl"]
    tuned = convtune("tune", "--conv-config", SMALL, *PLUGIN, *flags, "--timeout", 7, env=LOG_ON)
    assert tuned.code == 1, tuned.stderr
    (folder / "log.txt").write_text(tuned.stderr)
    return folder


def text_log(logs):
    return (logs / "log.txt").read_text()


@pytest.mark.parametrize("name", ["log.txt", "log.jsonl"])
def test_the_failures_recur_under_the_logs_timeout(logs, name):
    replayed = convtune("replay", logs / name, *PLUGIN, "--json")

    trials = replayed.problem["trials"]
    assert sorted(each["perf_config"]["tile"] for each in trials) == [8, 16]
    assert {(each["perf_config"]["unroll"], each["fault"]) for each in trials} == {(4, "mismatch")}
    assert all("--timeout 7 " in each["repro"] for each in trials)
    for finding in replayed.json["replayed"]:
        assert (finding["recurs"], finding["differences"]) == (True, [])
        assert re.search(r"wrong in (\d+) of \1 launches", finding["detail"])
    assert replayed.code == 1


def test_a_log_cut_off_on_another_machine_is_replayed_and_compared(logs):
    lines = text_log(logs).splitlines()
    first_start = next(n for n, line in enumerate(lines) if "[GetSolution]" in line)
    log = "\n".join(f"12:00:01 \x1b[1mgpu-job\x1b[0m | {line}" for line in lines[: first_start + 1])
    log = re.sub(r"python=\S+", "python=3.0.1", log)

    replayed = convtune("replay", "-", *PLUGIN, stdin=log)

    assert "unfinished: fwd fp32" in replayed.stdout
    assert "does not recur: right in all" in replayed.stdout
    assert "differ from the log's: python was 3.0.1, here 3." in replayed.stdout
    assert replayed.code == 0


def test_last_runs_the_winner_and_a_flag_beats_the_log(logs, tmp_path):
    flags = ["--last", "--timeout", 9, "--json", "--junit", tmp_path / "junit.xml"]
    replayed = convtune("replay", logs / "log.txt", *PLUGIN, *flags)

    (trial,) = replayed.problem["trials"]
    assert (trial["status"], trial["perf_config"]["unroll"]) == ("pass", 1)
    assert "--timeout 9 " in trial["repro"]
    assert (tmp_path / "junit.xml").read_text().count("<testcase") == 1
    assert replayed.code == 0


def test_a_log_never_loads_the_plug_in_that_it_names(logs, tmp_path):
    plugin, mark = tmp_path / "named.py", tmp_path / "loaded"
    plugin.write_text(f"open({str(mark)!r}, 'w').close()")

    replayed = convtune("replay", "-", stdin=text_log(logs).replace(str(PLUGIN[1]), str(plugin)))

    assert f"add --plugin {plugin}" in replayed.stderr
    assert (replayed.code, mark.exists()) == (2, False)


def test_the_logs_kind_of_device_is_used():
    pytest.importorskip("triton")
    sizes = "--batchsize 1 --in_channels 1 --out_channels 1 --in_h 1 --in_w 1 --fil_h 1 --fil_w 1"
    log = f"""
        convtune: Warning [Toolchain] kind=interpreter
        convtune: Warning [GetSolution] --conv-config "{sizes} --solver igemm"
        convtune: Warning [GetSolution] --conv-config "{sizes} --solver elsewhere"
    """

    replayed = convtune("replay", "-", "--json", stdin=log)

    assert "device interpreter" in replayed.stderr
    assert [each["recurs"] for each in replayed.json["replayed"]] == [False, None]
    assert "--plugin" in replayed.json["replayed"][1]["detail"]
    assert replayed.code == 3


def test_a_clean_log_has_nothing_to_replay(logs):
    clean = "\n".join(line for line in text_log(logs).splitlines() if "unroll=1" in line)

    replayed = convtune("replay", "-", "--json", stdin=clean)

    assert "nothing to replay" in replayed.stderr
    assert (replayed.code, replayed.json["problems"]) == (0, [])


def test_a_missing_or_damaged_log_is_bad_input(logs, tmp_path):
    missing = convtune("replay", tmp_path / "none.log")
    damaged = convtune("replay", "-", stdin=text_log(logs).replace("--in_h 7", "--in_h seven"))

    assert (missing.code, damaged.code) == (2, 2)
    assert "none.log: No such file" in missing.stderr
    assert re.fullmatch(r"convtune: error: <stdin>, line \d+: .*seven.*\n", damaged.stderr)
