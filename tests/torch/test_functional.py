import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import convtune.torch as ours
from tests.support.tensors import assert_same, integers, results

EACH_ONCE = {"fwd": 1, "bwd": 1, "wrw": 1}
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

CALLS = [
    ("conv1d", (2, 4, 9), (6, 4, 3), {"stride": 2, "padding": 1}),
    ("conv1d", (4, 9), (6, 2, 4), {"padding": "same", "groups": 2}),
    ("conv2d", (2, 4, 7, 8), (6, 4, 3, 2), {"stride": [2, 1], "padding": (0, 3)}),
    ("conv2d", (2, 4, 7, 8), (8, 1, 3, 3), {"dilation": (2,), "padding": "valid", "groups": 4}),
    ("conv2d", (2, 4, 7, 8), (6, 4, 2, 4), {"dilation": (3, 1), "padding": "same"}),
    ("conv2d", (4, 7, 8), (6, 4, 1, 1), {"stride": 3}),
    ("conv2d", (1, 1, 5, 5), (1, 1, 5, 5), {}),
    ("conv3d", (2, 4, 4, 5, 6), (2, 2, 2, 3, 1), {"padding": "same", "groups": 2}),
    ("conv_transpose1d", (2, 4, 5), (4, 3, 3), {"stride": 3, "output_padding": 2, "groups": 2}),
    ("conv_transpose2d", (2, 4, 5, 4), (4, 3, 3, 2), {"stride": 2, "output_padding": (1, 0)}),
    ("conv_transpose2d", (4, 5, 4), (4, 3, 3, 3), {"padding": 2, "dilation": 2}),
    ("conv_transpose3d", (1, 2, 3, 3, 4), (2, 3, 2, 2, 3), {"stride": (1, 2, 2), "padding": 1}),
]


def operands(name, input_shape, weight_shape, options, channels_last=False):
    def tensor(shape):
        is_last = channels_last and len(shape) == len(weight_shape) > 3
        return integers(*shape, layout=LAST[len(shape)] if is_last else torch.contiguous_format)

    channels = weight_shape[1] * options.get("groups", 1) if "trans" in name else weight_shape[0]
    return tensor(input_shape), tensor(weight_shape), integers(channels)


@pytest.fixture
def layer(store_winners):
    """The operands of a conv2d whose three directions are tuned."""
    arguments = integers(2, 4, 6, 6), integers(6, 4, 3, 3), integers(6)
    store_winners(F.conv2d, *arguments)
    return arguments


def test_operands_of_one_shape_may_change_their_strides_between_calls(layer, calls):
    def with_gaps(tensor):
        return torch.stack([tensor.detach()] * 2, -1)[..., 0].requires_grad_()

    for gapped in None, 0, 1, 2, None:
        arguments = [with_gaps(each) if at == gapped else each for at, each in enumerate(layer)]
        assert_same(results(ours.conv2d, *arguments), results(F.conv2d, *arguments))
    assert calls == dict.fromkeys(EACH_ONCE, 5)


def test_a_gradient_may_change_its_strides_between_calls(layer, calls):
    found, expected = ours.conv2d(*layer), F.conv2d(*layer)
    dense = integers(*found.shape).detach()
    for gradient in dense, dense.mT, dense, dense[:1].expand_as(dense), torch._neg_view(dense):
        gradients = (torch.autograd.grad(each, layer, gradient, True) for each in (found, expected))
        assert_same(*gradients)
    assert calls == {"fwd": 1, "bwd": 4, "wrw": 4}


def test_a_tensor_that_is_its_own_filter_is_planned_once(store_winners, calls, monkeypatch):
    store_winners(F.conv2d, tensor := integers(2, 3, 4, 4), tensor)
    for _ in range(2):
        assert_same(results(ours.conv2d, tensor, tensor), results(F.conv2d, tensor, tensor))
        monkeypatch.setattr("convtune.torch.plans._make_plan", None)
    assert calls == dict.fromkeys(EACH_ONCE, 2)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("directions", [["fwd", "bwd", "wrw"], ["fwd"], ["bwd"], ["wrw"], []])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call[0]}{call[1]}")
def test_exactly_the_tuned_directions_run_our_kernel(
    call, directions, channels_last, store_winners, calls
):
    name, options = call[0], call[-1]
    arguments = operands(*call, channels_last)
    store_winners(getattr(F, name), *arguments, only=directions, **options)
    found = results(getattr(ours, name), *arguments, **options)
    expected = results(getattr(F, name), *arguments, **options)
    assert_same(found, expected)
    if "3d" not in name:  # In 3-D, torch's own CPU kernels do not agree on a layout.
        assert found[0].is_contiguous() == expected[0].is_contiguous()
    assert calls == dict.fromkeys(directions, 1)


def test_the_profiler_shows_our_kernels_and_none_of_torchs(layer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(ours.conv2d, *layer)
    names = {event.name for event in profile.events()}
    assert {f"convtune::{direction} counting" for direction in EACH_ONCE} <= names
    assert not [name for name in names if name.startswith("aten::") and "conv" in name]


def test_the_signatures_are_torchs():
    for name in {call[0] for call in CALLS}:
        schema = getattr(torch.ops.aten, name).overloads()[0]
        theirs = getattr(getattr(torch.ops.aten, name), schema)._schema.arguments
        assert list(inspect.signature(getattr(ours, name)).parameters) == [a.name for a in theirs]


def test_only_the_gradients_that_are_needed_are_computed(layer, calls):
    input, weight, bias = layer
    results(ours.conv2d, input.detach(), weight, None)
    results(ours.conv2d, input.detach(), weight.detach(), bias)
    with torch.inference_mode():
        assert_same(ours.conv2d(input + 1, weight, bias), F.conv2d(input + 1, weight, bias))
    assert calls == {"fwd": 3, "wrw": 1}


def test_autocast_picks_the_winners_of_its_own_type(layer, store_winners, calls):
    with torch.autocast("cpu", torch.bfloat16):
        assert ours.conv2d(*layer).dtype == torch.bfloat16
        assert not calls
        store_winners(F.conv2d, *layer)
        assert_same(results(ours.conv2d, *layer), results(F.conv2d, *layer))
        assert ours.conv2d(*(each.double() for each in layer)).dtype == torch.float64
    assert calls == EACH_ONCE


def test_views_of_any_strides_and_alignment_are_taken(layer, calls):
    input = integers(2, 4, 6, 13)[..., 1::2]
    weight = integers(6 * 4 * 3 * 3 + 1)[1:].view(6, 4, 3, 3)

    def gradients(function):
        return torch.autograd.grad(function(input, weight).sum(), (input, weight))

    assert_same(gradients(ours.conv2d), gradients(F.conv2d))
    assert calls == EACH_ONCE


def test_gradients_of_gradients_are_right(layer, calls):
    def penalty(function):
        gradients = torch.autograd.grad(function(*layer).square().sum(), layer, create_graph=True)
        return torch.autograd.grad(sum(each.sum() for each in gradients), layer)

    assert_same(penalty(ours.conv2d), penalty(F.conv2d))
    assert calls["fwd"] == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_function_transforms_and_forward_mode_work(layer):
    input, weight, _ = (each.detach() for each in layer)

    def transformed(function):
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(input, input), weight)
            tangent = forward_ad.unpack_dual(dual).tangent
        return (
            tangent,
            torch.vmap(lambda each: function(each, weight))(torch.stack([input, -input])),
            torch.func.grad(lambda each: function(input, each).sum())(weight),
            torch.autograd.functional.jacobian(
                lambda x: function(x, weight), input, vectorize=True
            ),
        )

    assert_same(transformed(ours.conv2d), transformed(F.conv2d))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w: (x.double(), w.double()),
        lambda x, w: (x.cfloat(), w.cfloat()),
        lambda x, w: (x.long(), w.long()),
        lambda x, w: (x[:0], w),
        lambda x, w: (x.to("meta"), w.to("meta")),
        lambda x, w: (x.as_subclass(type("Tagged", (torch.Tensor,), {})), w),
    ],
)
def test_what_no_kernel_of_ours_takes_is_left_to_torch(change, layer, calls):
    arguments = change(*layer[:2])
    found, expected = ours.conv2d(*arguments), F.conv2d(*arguments)
    assert type(found) is type(expected)
    assert_same(found, expected)
    assert not calls


def test_output_padding_beyond_the_stride_is_left_to_torch():
    arguments, options = (
        (integers(1, 2, 4), integers(2, 3, 2)),
        {"output_padding": 1, "dilation": 2},
    )
    assert_same(
        results(ours.conv_transpose1d, *arguments, **options),
        results(F.conv_transpose1d, *arguments, **options),
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"bias": torch.ones(1)},
        {"bias": torch.ones(6).double()},
        {"weight": torch.ones(6, 3, 3, 3)},
        {"weight": torch.ones(6, 4, 7, 7)},
        {"weight": torch.ones(6, 4, 3)},
        {"weight": None},
        {"input": torch.ones(6, 6)},
        {"stride": 0},
        {"stride": 1.0},
        {"stride": (1, 1, 1)},
        {"padding": -1},
        {"padding": "full"},
        {"padding": "same", "stride": 2},
        {"groups": 0},
    ],
    ids=lambda wrong: ",".join(wrong),
)
def test_a_bad_call_raises_torchs_own_error(wrong, layer):
    arguments = {"input": layer[0], "weight": layer[1], **wrong}
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.conv2d(**arguments)
    with pytest.raises(expected.type) as found:
        ours.conv2d(**arguments)
    assert str(found.value).partition("got")[0] == str(expected.value).partition("got")[0]


def test_our_kernels_can_be_switched_off(layer, calls):
    with ours.disabled():
        output = ours.conv2d(*layer)
    output.sum().backward()
    assert not calls
