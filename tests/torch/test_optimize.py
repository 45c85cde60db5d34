import copy
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import convtune
import convtune.torch as ours
from convtune.torch.discovery import find_convolutions
from convtune.tuning.session import Session
from tests.support.tensors import assert_same, integers, our_kernels

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Doubled(nn.Conv2d):
    def forward(self, input):
        return F.conv2d(input, weight=2 * self.weight, padding="same")


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


class Network(nn.Module):
    """Five convolutions, each called in a way of its own."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.reflected = nn.Conv2d(4, 4, (2, 3), padding="same", padding_mode="reflect", groups=4)
        self.doubled = Doubled(4, 2, 1, bias=False)
        self.up = nn.ConvTranspose2d(2, 2, 2, stride=2)
        self.filter = nn.Parameter(torch.empty(2, 2, 3))
        for parameter in self.parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape).float()

    def forward(self, images):
        hidden = self.doubled(self.reflected(self.stem(images).relu_()))
        hidden = self.up(hidden, output_size=(11, 11))
        return torch.conv1d(hidden.flatten(2), self.filter, stride=2)


@pytest.fixture
def images():
    return integers(2, 3, 5, 5).detach()


@pytest.fixture
def optimized(store_winners, images, monkeypatch):
    """Optimizes a model whose winners are stored, and gives it with an untouched copy."""
    monkeypatch.delattr(Session, "tune")

    def optimize(model, **stored):
        original = copy.deepcopy(model)
        store_winners(model, images, **stored)
        return ours.optimize(model, images), original

    return optimize


def step(model, images):
    output = model(images)
    return output, *torch.autograd.grad(output.sum(), list(model.parameters()))


def test_modules_and_functional_calls_all_run_our_kernels(optimized, images, calls):
    model, original = optimized(Network())
    assert not calls
    assert_same(step(model, images), step(original, images))
    assert calls == {"fwd": 5, "bwd": 4, "wrw": 5}
    layers = {choice.layer for choice in ours.choices(model)}
    assert layers == {"stem", "reflected", "doubled", "up", ""}


def test_a_kernel_that_measured_slower_is_not_used(optimized, images, calls):
    model, original = optimized(Network(), baseline_us=5)
    assert_same(step(model, images), step(original, images))
    assert not calls
    assert str(ours.choices(model)[0]) == (
        "stem: fwd fp32 NCHW n2 c3 5x5 k4 3x3 p1: torch, since torch's kernel measured faster"
        " (ours 10.0 us, torch's 5.0 us)"
    )


def test_checkpoints_load_both_ways_and_an_optimizer_keeps_its_parameters(optimized):
    model = Network()
    parameters = list(map(id, model.parameters()))
    model, original = optimized(model)
    assert list(map(id, model.parameters())) == parameters
    assert list(model.state_dict()) == list(original.state_dict())
    assert repr(model) == repr(original)
    original.load_state_dict(model.state_dict())
    model.load_state_dict(Network().state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_parameters_and_our_kernels(clone, optimized, images, calls):
    model, original = optimized(Network())
    other = clone(model)
    nn.init.zeros_(model.stem.weight)
    assert_same(step(other, images), step(original, images))
    assert calls["wrw"] == 5
    assert ours.choices(other) == ours.choices(model)


def test_the_model_compiles_to_one_graph_and_exports(optimized, images, calls):
    model, original = optimized(Network())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, images), step(original, images))
    assert calls == {"fwd": 5, "bwd": 4, "wrw": 5}
    exported = torch.export.export(model, (images,))
    assert str(exported.graph).count("convtune.convolution") == 5


def test_tracers_that_know_only_torchs_convolution_get_it(optimized, images):
    model, original = optimized(nn.Sequential(nn.Conv2d(3, 2, 3), nn.ConvTranspose2d(2, 2, 1)))
    assert_same(torch.jit.trace(model, images)(images), original(images))
    assert_same(torch.fx.symbolic_trace(model[0])(images), original[0](images))


def test_a_traced_graph_has_its_calls_replaced(optimized, images, calls):
    model, original = optimized(torch.fx.symbolic_trace(nn.Sequential(Doubled(3, 2, 1))))
    torch.testing.assert_close(copy.deepcopy(model)(images), original(images))
    assert calls == {"fwd": 1}


def test_a_parametrization_stays_and_can_be_removed(optimized, images, calls):
    model = Network()
    parametrize.register_parametrization(model.stem, "weight", Negated())
    model, original = optimized(model)
    assert_same(step(model, images), step(original, images))
    parametrize.remove_parametrizations(model.stem, "weight")
    assert_same(model(images), original(images))
    assert calls["wrw"] == 5


def test_optimizing_again_adds_the_new_shapes(optimized, images, store_winners):
    model, _ = optimized(Network())
    before = len(ours.choices(model))
    store_winners(model, images[:1])
    assert len(ours.choices(ours.optimize(model, {"images": images[:1]}))) == 2 * before


def test_the_example_run_leaves_no_trace(images):
    class Restless(nn.Sequential):
        steps = 0

        def forward(self, images):
            self.steps += random.random() + np.random.rand()
            return super().forward(images)

    model = Restless(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    pending = model(images.clone()).sum()

    def state():
        generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[2]
        return copy.deepcopy((model.state_dict(), model.steps, images, generators))

    before = state()
    assert find_convolutions(model, images)
    assert_same(state(), before)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    pending.backward()


def test_the_problems_follow_autocast_layout_and_what_needs_gradients(images):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1).requires_grad_(False))
    model.to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        training = [f"{use.layer} {use.problem}" for use in find_convolutions(model, images)]
    assert training == [
        "0 fwd bf16 NHWC n2 c3 5x5 k4 3x3",
        "0 wrw bf16 NHWC n2 c3 5x5 k4 3x3",
        "1 fwd bf16 NHWC n2 c4 3x3 k4 1x1",
        "1 bwd bf16 NHWC n2 c4 3x3 k4 1x1",
    ]
    with torch.inference_mode():
        assert [use.problem.direction for use in find_convolutions(model, images)] == ["fwd"] * 2


def test_tuning_measures_both_sides_and_uses_the_faster(images, tmp_path):
    pytest.importorskip("iree.compiler")
    model = Network().stem
    original = copy.deepcopy(model)
    ours.optimize(model, (images,), solver="vector", max_trials=1, db=tmp_path / "own.db")
    choices = ours.choices(model)
    assert [choice.problem.direction for choice in choices] == ["fwd", "wrw"]
    for choice in choices:
        assert choice.solver == ("vector" if choice.time_us < choice.baseline_us else None)
    with our_kernels() as names:
        assert_same(step(model, images), step(original, images))
    assert names == [f"{choice.problem.direction} vector" for choice in choices if choice.solver]


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (lambda: F.relu, {}, "must be a torch.nn.Module"),
        (lambda: nn.LazyConv2d(4, 3), {}, "run it once first"),
        (Network, {"batchsize": 8}, "takes no batchsize"),
        (Network, {"max_trails": 8}, "did you mean --max-trials"),
        (Network, {"device": "gpu"}, "the model runs on the cpu"),
    ],
)
def test_bad_input_gets_a_clear_error(make_model, options, message, images):
    with pytest.raises(convtune.InputError, match=message):
        ours.optimize(make_model(), images, **options)
