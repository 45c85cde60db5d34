"""End to end, with Inductor's own code. Its compiler is slow, so these are few."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code

import convtune
import convtune.torch as ours
from convtune.torch.kernels import TensorKernel
from convtune.tuning.session import Session
from tests.support.compiling import Block, compiled_like_torch, ran, store_fused


@pytest.fixture
def misfits(monkeypatch):
    """Each address that Inductor's code passed misaligned."""

    def launch(kernel, addresses, owners):
        found.extend(address for address in addresses if address % 64)
        return original(kernel, addresses, owners)

    found, original = [], TensorKernel.launch
    monkeypatch.setattr(TensorKernel, "launch", launch)
    return found


def test_inference_copies_nothing_between_our_kernels_and_has_torchs_strides(sessions, misfits):
    model, images = Block().eval(), torch.randn(2, 6, 5, 5)
    with torch.no_grad():
        compiled, (code,) = run_and_get_code(compiled_like_torch, model, images)
        assert compiled(images).stride() == model(images).stride()
        with ours.disabled():
            torch.testing.assert_close(compiled(images), model(images))
    assert sum(ran().values()) == 8 and not misfits
    # For the scales with the first weights, for the other 3x3 weight, and for the output.
    assert code.count("async_compile.cpp_pybinding(") == 3
    assert "= torch.ops.convtune." not in code and "extern_kernels.convolution(" not in code
    assert code.count("torch.cat([") == 1


def test_a_training_step_saves_its_tensors_channels_last(sessions, misfits):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 2))
    compiled_like_torch(model, torch.randn(2, 4, 6, 6, requires_grad=True), tolerance=1e-3)
    assert ran() == {"fwd bias,stats": 1, "fwd bias": 1, "bwd": 2, "wrw": 2} and not misfits
    assert {each.problem.x_layout for each in ours.choices()} == {"NHWGC"}


def test_inductor_allocates_a_real_kernels_statistics_and_workspace(monkeypatch):
    pytest.importorskip("iree.compiler")
    monkeypatch.setattr("convtune.torch.backend.choosing._LAUNCH_US", 1e9)

    def model(x, w):
        first = F.conv2d(x[2:], w, padding=1)
        second = F.conv2d(first, w, padding=1)
        return [torch.var_mean(each, (0, 2, 3), correction=0) for each in (first, second)]

    x, w = (torch.randn(n, 8, 3, 3).to(memory_format=torch.channels_last) for n in (4, 8))
    options = {"solver": "vector", "max_trials": 1}
    compiled, (code,) = run_and_get_code(lambda: compiled_like_torch(model, x, w, options=options))
    misaligned = torch.randn(x.numel() + 4)[4:].as_strided(x.shape, x.stride())
    for each in x.neg_(), x.neg_(), misaligned:
        torch.testing.assert_close(compiled(each, w), model(each, w), rtol=1e-4, atol=1e-4)
    assert [(each.problem.epilogue, each.calls) for each in ours.choices()] == [(("stats",), 8)]
    assert "torch.uint8)" in code and f".data_ptr() + {x[:2].nbytes}," in code


def test_a_concatenation_that_is_pooled_stays_channels_last(sessions):
    def model(x, w, b):
        return F.max_pool2d(torch.cat([layer(x, w, b), layer(x, -w, b)], 1), 3, 2, ceil_mode=True)

    images = torch.randn(2, 4, 8, 8).to(memory_format=torch.channels_last)
    with inductor_config.patch(force_pointwise_cat=True):  # As on a GPU.
        _, (code,) = run_and_get_code(compiled_like_torch, model, images, *arguments()[1:])
    assert "(2, 16, 6, 6), (576, 1, 96, 16)" in code and "(576, 36, 6, 1)" not in code


def layer(x, w, b):
    return F.conv2d(x, w, b).relu()


def arguments(batch=2):
    x, w = (torch.randn(n, 4, 3, 3).to(memory_format=torch.channels_last) for n in (batch, 8))
    return x, w, torch.randn(8)


def test_no_cache_returns_an_earlier_decision(sessions):
    compiled_like_torch(layer, *arguments())
    for plain_us, calls in (1, 1), (1000, 2):
        store_fused(sessions[0][0], plain_us)
        torch.compiler.reset()
        compiled_like_torch(layer, *arguments())
        assert ran() == {"fwd bias,relu": calls}


def test_a_model_is_really_tuned_and_then_runs_from_its_bundle(monkeypatch, tmp_path, graphs):
    pytest.importorskip("iree.compiler")
    # Ours wins whatever the clock says.
    monkeypatch.setattr("convtune.torch.backend.choosing._LAUNCH_US", 1e9)
    options = {"solver": "vector", "max_trials": 1, "db": tmp_path / "own.db"}
    compiled_like_torch(layer, *arguments(), options=options)
    (tuned,) = ours.choices()
    assert (tuned.solver, tuned.calls) == ("vector", 1)
    ours.save_bundle(nn.Module(), tmp_path / "model.bundle")

    torch.compiler.reset()
    monkeypatch.delattr(Session, "tune")
    monkeypatch.delattr(Session, "client")
    monkeypatch.setenv("CONVTUNE_BUNDLE", str(tmp_path / "model.bundle"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    compiled = compiled_like_torch(layer, *arguments(), dynamic=False)
    assert ours.choices() == [tuned]
    compiled_like_torch(layer, *arguments(3), dynamic=False)
    assert (ours.choices()[1].reason, ours.choices()[1].calls) == ("it has no stored winner", 1)
    monkeypatch.setenv("CONVTUNE_STRICT", "1")
    compiled(*arguments())
    with pytest.raises(convtune.UnavailableError, match="nothing was decided for fwd fp32 NHWC n3"):
        compiled(*arguments(3))
    assert not list((tmp_path / "user-data").rglob("*.db"))
