import json
import runpy
import sys

import pytest
import torch

from convtune.tuning.session import Session
from tests.support.command import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "training_step.py"))


def test_the_tiny_step_reuses_stored_winners_and_matches(
    script, store_winners, calls, monkeypatch, tmp_path
):
    model, images = script["tiny_model"]()
    store_winners(model.to(memory_format=torch.channels_last), images)
    monkeypatch.delattr(Session, "tune")
    for flag in "benchmark", "allow_tf32":  # So that they are put back.
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    monkeypatch.setattr(sys, "argv", ["", "--cpu", "--json", str(tmp_path / "figures.json")])
    assert script["main"]() == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["optimize"]["counting"] == 2
    assert figures["eager_match"]["met"]
    assert calls["fwd"] == calls["wrw"] > 0


def test_convolutions_are_what_the_step_without_them_lacks(script):
    span, convolutions_us = script["Span"], script["convolutions_us"]
    hollow = [span(0, 1, "cast"), span(1, 2, "norm"), span(2, 3, "gemm")]
    # A convolution may share a name with another kernel, and overlap the one before it.
    whole = [span(0, 2, "cast"), span(1, 5, "pack"), span(4, 9, "gemm"), span(10, 20, "norm")]
    assert convolutions_us([*whole, span(20, 50, "gemm")], hollow) == 7
    assert convolutions_us(whole, hollow) is None


def test_the_step_without_convolutions_has_every_gradient(script):
    model, images = script["tiny_model"]()
    hollow = script["without_convolutions"](model, torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        hollow(images).sum().backward()
    assert not [event.name for event in profile.events() if "conv" in event.name]
    assert all(each.grad.shape == each.shape for each in hollow.parameters())
