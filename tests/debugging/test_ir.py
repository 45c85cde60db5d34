import pytest

import convtune as api
from tests.support.command import FAULTS, SMALL, convtune
from tests.support.folders import PLANTED, PLANTED_IR, TINY, only_folder

pytest.importorskip("iree.compiler")


def test_an_edit_is_validated_and_touches_neither_cache_nor_database(tmp_path):
    edited = tmp_path / "my edit.mlir"
    edited.write_text(convtune("emit", *PLANTED).stdout.replace("arith.mulf", "arith.addf"))
    ran = convtune("run", *PLANTED, "--ir", edited, "--json")
    assert (ran.code, ran.problem["trials"][0]["status"]) == (1, "wrong")
    assert f"--ir '{edited}'" in ran.repros[0]
    assert api.tune(TINY, plugin=PLANTED_IR, solver="planted_ir", max_trials=1).best


def test_a_file_replaces_the_launch_that_it_is_named_after(tmp_path):
    api.load(TINY, solver="vector", keep_temps=tmp_path / "kept")
    packing = only_folder(tmp_path / "kept") / "pack_w.mlir"
    packing.write_text(f"// mine\n{packing.read_text()}")
    assert api.run(TINY, solver="vector", ir=packing, keep_temps=tmp_path / "edited").best
    files = only_folder(tmp_path / "edited").glob("*.mlir")
    assert [each.name for each in files if "// mine" in each.read_text()] == ["pack_w.mlir"]


def test_a_syntax_error_names_the_users_file_and_line(tmp_path):
    (tmp_path / "mine.mlir").write_text("\nnonsense")
    ran = api.run(TINY, plugin=PLANTED_IR, solver="planted_ir", ir=tmp_path / "mine.mlir")
    (trial,) = ran.problems[0].trials
    assert trial.status == "compile-error"
    assert "mine.mlir:2:" in trial.detail


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("missing.mlir", {}, "No such file"),
        (".", {}, "directory"),
        ("empty.mlir", {}, "is empty"),
        ("some.mlir", {"plugin": FAULTS, "solver": "right"}, "has no IR"),
        ("some.mlir", {"device": "interpreter"}, "makes no IR"),
    ],
)
def test_a_file_that_cannot_be_launched_is_bad_input(tmp_path, name, options, words):
    if "device" in options:
        pytest.importorskip("triton")
    (tmp_path / "empty.mlir").write_text("\n")
    (tmp_path / "some.mlir").write_text("module {}")
    with pytest.raises(api.InputError, match=words):
        api.run(SMALL, ir=tmp_path / name, **options)
