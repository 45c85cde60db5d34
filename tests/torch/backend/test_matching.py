"""What is fused and what is not. Each case also has to give torch's results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor_config

from tests.support.compiling import Block, compiled_like_torch, listed, ran, randomized

pytestmark = pytest.mark.usefixtures("sessions", "graphs")

ACTIVATIONS = [
    ("relu", lambda v: v.relu_()),
    ("relu", lambda v: v.clamp(min=0)),
    ("relu6", F.relu6),
    ("relu6", lambda v: v.clamp(0, 6)),
    ("leaky_relu:0.2", lambda v: F.leaky_relu(v, 0.2, inplace=True)),
    ("sigmoid", torch.sigmoid),
    ("silu", F.silu),
    ("silu", lambda v: v.sigmoid() * v),
    ("gelu", F.gelu),
    ("gelu", lambda v: v * 0.5 * (1.0 + torch.erf(v / 2**0.5))),
    ("gelu_tanh", lambda v: F.gelu(v, approximate="tanh")),
    ("gelu_tanh", lambda v: 0.5 * v * (1 + torch.tanh(0.7978845608 * (v + 0.044715 * v**3)))),
    ("hardswish", F.hardswish),
    ("hardswish", lambda v: v * F.hardsigmoid(v)),
    # Near misses, of which the beginning or nothing is fused.
    ("relu", lambda v: v.relu().clamp(max=5)),
    ("", lambda v: v.clamp(-1, 6)),
    ("", lambda v: v * torch.sigmoid(1.702 * v)),
    ("", lambda v: v * F.relu6(v + 3) / 5),
    ("", F.elu),
    ("", lambda v: torch.where(v > 1, v, 0.2 * v)),
    ("", lambda v: (v * (gate := v.sigmoid()), gate)),
    ("", lambda v: v.half().relu()),
]


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def fused_steps(graph):
    """For each of our kernels, in the graph's order."""
    names = [node.args[1] for node in graph.graph.nodes if "convtune._kernel" in str(node.target)]
    return [name.partition("--epilogue ")[2].split(" ")[0] for name in names]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_activation_is_found_however_it_is_written(dtype, graphs):
    def model(x, w):
        return [activation(F.conv2d(x + i, w)) for i, (_, activation) in enumerate(ACTIVATIONS)]

    x, w = tensors((2, 3, 4, 4), (5, 3, 1, 1), dtype=dtype)
    compiled_like_torch(model, x * 4 - 8, w / 2, tolerance=1e-4 if dtype == torch.float32 else 0.05)
    assert fused_steps(graphs[0]) == [step for step, _ in ACTIVATIONS]
    assert sum(ran().values()) == len(ACTIVATIONS)


def _mutates_its_input(conv, x, skip, vector):
    result = conv(x)
    x.mul_(2)
    return result.add_(x).relu_()


def _mutates_the_addend(conv, x, skip, vector):
    skip += conv(x)
    return skip.relu()


def _mutates_a_view(conv, x, skip, vector):
    result = conv(x)
    result[:, 0] = 1
    return result.relu()


CASES = {
    "used twice": ("bias", lambda conv, x, skip, v: (y := conv(x)).relu() + y.exp()),
    "returned": ("bias,add", lambda conv, x, skip, v: ((y := conv(x) + skip), y.relu())),
    "doubled": ("bias", lambda conv, x, skip, v: (y := conv(x)) + y),
    "own addend": ("bias", lambda conv, x, skip, v: (y := conv(x)) + y.flip(0)),
    "its input added": ("bias,add,relu", lambda conv, x, skip, v: (x + conv(x)).relu()),
    "added last": ("bias,relu,add", lambda conv, x, skip, v: conv(x).relu() + skip),
    "two adds": ("bias,add", lambda conv, x, skip, v: conv(x) + skip + x),
    "strided addend": ("bias,add", lambda conv, x, skip, v: conv(x) + skip.transpose(2, 3)),
    "broadcast batch": ("bias", lambda conv, x, skip, v: conv(x) + skip[:1]),
    "broadcast width": ("bias", lambda conv, x, skip, v: conv(x) + v),
    "broadcast result": ("bias", lambda conv, x, skip, v: conv(x[:1]) + skip),
    "expanded": ("bias", lambda conv, x, skip, v: conv(x) + v.expand(2, 4, 4, 4)),
    "alpha": ("bias", lambda conv, x, skip, v: torch.add(conv(x), skip, alpha=2)),
    "subtracted": ("bias", lambda conv, x, skip, v: conv(x) - skip),
    "subtracted from": ("bias", lambda conv, x, skip, v: v.view(4, 1, 1) - conv(x)),
    "promoted": ("bias", lambda conv, x, skip, v: (conv(x) + skip.double()).float()),
    "narrower addend": ("bias", lambda conv, x, skip, v: conv(x) + skip.bfloat16()),
    "number": ("bias", lambda conv, x, skip, v: (conv(x) + 1).relu()),
    "layer scale": ("scale,bias,add", lambda conv, x, skip, v: v[:, None, None] * conv(x) + skip),
    "divided": ("scale,bias", lambda conv, x, skip, v: conv(x) / (v * v + 1).view(1, 4, 1, 1)),
    "late scale": ("bias,relu", lambda conv, x, skip, v: conv(x).relu() * v.view(4, 1, 1)),
    "gated": ("bias", lambda conv, x, skip, v: conv(x) * x.mean((0, 2, 3), keepdim=True)),
    "mutated input": ("bias,add,relu", _mutates_its_input),
    "mutated addend": ("bias,add", _mutates_the_addend),
    "mutated view": ("bias", _mutates_a_view),
}


def test_an_epilogue_ends_where_fusing_would_be_wrong(graphs):
    def model(weight, bias, vector, *images):
        def conv(x):
            return F.conv2d(x, weight, bias, padding=1)

        pairs = zip(CASES.values(), images[::2], images[1::2], strict=True)
        return [case(conv, x, skip, vector) for (_, case), x, skip in pairs]

    compiled_like_torch(model, *tensors((4, 4, 3, 3), 4, 4, *[(2, 4, 4, 4)] * 2 * len(CASES)))
    found = dict(zip(CASES, fused_steps(graphs[0]), strict=True))
    assert found == {name: steps for name, (steps, _) in CASES.items()}
    assert sum(ran().values()) == len(CASES)


def _first(image):
    return image.permute(0, 3, 1, 2)


LINEAR_CASES = [
    ("bias,gelu", lambda linear, x, v: F.gelu(linear(x))),
    ("scale,bias,add", lambda linear, x, v: linear(x) * v + x),
    ("scale,bias,add", lambda linear, x, v: _first(linear(x)) * v.view(4, 1, 1) + x),
    ("bias,add,relu", lambda linear, x, v: (linear(x) + _first(x)).relu()),
    (None, lambda linear, x, v: linear(x)),
    (None, lambda linear, x, v: linear(x) * v.view(4, 1, 1)),
    (None, lambda linear, x, v: _first(linear(x)) * v),
    (None, lambda linear, x, v: linear(x.flatten(1, 2)).relu()),
    (None, lambda linear, x, v: linear(x).view(2, 8, 2, 4).relu()),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_16_bit_linear_layer_on_an_image_is_a_convolution(dtype, graphs):
    def model(weight, bias, vector, *images):
        def linear(x):
            return F.linear(x, weight, bias)

        pairs = zip(LINEAR_CASES, images, strict=True)
        results = [case(linear, x, vector) for (_, case), x in pairs]
        return F.conv2d(images[0], weight[..., None, None]), results

    inputs = tensors((4, 4), 4, 4, *[(2, 4, 4, 4)] * len(LINEAR_CASES), dtype=dtype)
    compiled_like_torch(model, *inputs, tolerance=0.05)
    expected = [steps for steps, _ in LINEAR_CASES if steps and dtype is torch.bfloat16]
    assert fused_steps(graphs[0]) == [*expected, ""]


def test_a_computed_bias_is_read_as_it_is():
    def model(x, w, scale):
        return F.conv2d(x, w, x.sum((0, 2, 3))) * scale

    compiled_like_torch(model, *tensors((2, 4, 4, 4), (4, 4, 1, 1), (4, 1, 1)))
    assert ran() == {"fwd bias": 1}


def test_batch_norms_share_their_launches_and_follow_their_parameters(graphs, sessions):
    model, (images,) = Block().eval(), tensors((2, 6, 5, 5))
    with torch.no_grad():
        compiled = compiled_like_torch(model, images)
        expected = {"fwd scale,bias,relu": 1, "fwd scale,bias": 1, "fwd scale,bias,add,relu": 2}
        assert ran() == listed() == expected
        for tensor in (*model.parameters(), model.first[1].running_var):
            tensor.data.mul_(1.5)
        torch.testing.assert_close(compiled(images), model(images), rtol=1e-4, atol=1e-4)
    (graph,) = graphs
    targets = [str(node.target) for node in graph.graph.nodes]
    assert targets.count("aten.sqrt.default") == targets.count("convtune._concatenate.default") == 1
    assert "aten.convolution.default" not in targets
    assert len(sessions) == 1


def test_training_fuses_the_statistics_and_the_gradients_sum(sessions):
    compiled_like_torch(Block(), torch.randn(3, 6, 5, 5, requires_grad=True))
    assert ran() == listed() == {"fwd stats": 4, "bwd": 2, "bwd add": 2, "wrw": 4}
    assert len(sessions) == 2


@pytest.mark.parametrize("trains", [False, True])
def test_every_rank_and_transposed_layers(trains):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                nn.Sequential(conv, norm(4), nn.ReLU())
                for conv, norm in [
                    (nn.Conv1d(2, 4, 3, 2, groups=2), nn.BatchNorm1d),
                    (nn.ConvTranspose2d(2, 4, 3, 2, 1, 1), nn.BatchNorm2d),
                    (nn.Conv3d(2, 4, 2, padding=1, dilation=2), nn.BatchNorm3d),
                ]
            )

        def forward(self, *inputs):
            return [layer(each) for layer, each in zip(self.layers, inputs, strict=True)]

    inputs = [each.requires_grad_() for each in tensors((2, 2, 9), (2, 2, 3, 4), (2, 2, 3, 4, 3))]
    with torch.set_grad_enabled(trains):
        compiled_like_torch(randomized(Model()).train(trains), *inputs, tolerance=1e-3)
    inference = {"fwd scale,bias,relu": 2, "bwd scale,bias,relu": 1}
    training = {"fwd bias,stats": 2, "bwd bias,stats": 1, "fwd": 1, "bwd": 2, "wrw": 3}
    assert ran() == (training if trains else inference)


def test_autocast_gives_problems_of_its_type(sessions):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.SiLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        compiled_like_torch(randomized(model).eval(), torch.randn(2, 4, 3, 3), tolerance=0.03)
    assert ran() == {"fwd bias,silu": 1, "fwd scale,bias": 1}
    assert {(each.x_type, each.bias_type) for each in sessions[0]} == {("bf16", "fp32")}


def test_a_training_step_batches_its_casts_and_batch_norms_vectors(graphs):
    layers = [(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)) for _ in range(3)]
    model = randomized(nn.Sequential(*(each for pair in layers for each in pair)))
    with torch.autocast("cpu", torch.float16):
        compiled_like_torch(model, torch.randn(2, 4, 3, 3), tolerance=0.03)
    (weights, vectors), (gradients,) = (
        [[each.meta["val"].dim() for each in node.args[0]] for node in batches(module)]
        for module in graphs
    )
    assert weights == gradients == [4] * 3
    assert vectors.count(0) == 3 and vectors.count(1) >= 6


def test_a_weight_is_cast_after_it_was_written_to(graphs):
    def model(x, first, second):
        hidden = F.conv2d(x, first.half())
        return F.conv2d(hidden, second.mul_(2).half())

    x, *weights = tensors((2, 4, 3, 3), (4, 4, 1, 1), (4, 4, 1, 1))
    compiled_like_torch(model, x.half(), *weights, tolerance=0.03)
    assert ran() == {"fwd": 2} and not batches(graphs[0])


def test_buffers_that_are_written_from_each_other_are_not_batched(graphs):
    def model(x, w, first, second, third, fourth):
        values = second * 2, first + 1, third + 1, fourth * 2
        for buffer, value in zip((first, second, third, fourth), values, strict=True):
            buffer.copy_(value)
        return F.conv2d(x, w)

    compiled_like_torch(model, *tensors((2, 4, 3, 3), (4, 4, 1, 1), 2, 2, 3, 4))
    assert [len(each.meta["val"]) for each in batches(graphs[0])[0].args[0]] == [3, 4]


def batches(module):
    return module.graph.find_nodes(op="call_function", target=torch.ops.aten._foreach_copy.default)


def test_each_side_of_a_graph_break_is_fused(graphs):
    def model(x, w, b):
        hidden = F.conv2d(x, w, b)
        torch._dynamo.graph_break()
        return F.conv2d(hidden.relu(), w).relu()

    compiled_like_torch(model, *tensors((2, 4, 3, 3), (4, 4, 1, 1), 4))
    assert [fused_steps(each) for each in graphs] == [["bias"], ["relu"]]
    assert ran() == {"fwd bias": 1, "fwd relu": 1}


def test_frozen_weights_have_batch_norm_folded_into_them(monkeypatch):
    # Or oneDNN's packed operators take the layers, on the CPU.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.no_grad(), inductor_config.patch(freezing=True):
        compiled_like_torch(Block().eval(), torch.randn(2, 6, 5, 5))
    assert ran() == {"fwd bias,relu": 1, "fwd bias": 1, "fwd bias,add,relu": 2}
