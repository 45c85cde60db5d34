"""An optimized layer, and the graph exported from it, under all that torch does to a layer."""

import contextlib
import io

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import convtune
import convtune.torch as ours
from convtune.core.arrays import arrays_for
from convtune.formats import read_case
from convtune.runtime.operands import Operands
from tests.support.tensors import assert_same, integers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(params=["eager", "exported"])
def pair(request, optimized, images):
    """Our model and torch's."""
    layer = nn.Conv2d(3, 4, 3, padding=1)
    for parameter in layer.parameters():
        parameter.data = integers(*parameter.shape).detach()
    if request.param == "exported":
        layer.to(memory_format=torch.channels_last)
    images.requires_grad_()
    model, original = optimized(layer)
    if request.param != "eager":
        model = torch.export.export(model, (images,)).module()
    return model, original


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x + 1))).tangent


def forward_over_reverse(model, x):
    y = model(x)
    with forward_ad.dual_level():
        (gradient,) = grad(y, x, forward_ad.make_dual(y.detach(), y.detach() + 1))
        return tuple(forward_ad.unpack_dual(gradient))


def penalty(model, x):
    """The gradient of `abs`'s gradient is a ZeroTensor, which has no memory."""
    (gradient,) = grad(model(x).abs().sum(), x, create_graph=True)
    return grad(gradient.square().sum(), [x, model.weight])


def vmapped_gradients(model, x):
    y = model(x)
    both = torch.stack([y, -y]).detach()
    legacy = grad(y, x, both, is_grads_batched=True, retain_graph=True)
    return legacy, torch.vmap(lambda each: grad(y, x, each))(both)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    return y, grad(y.sum(), [x, *model.parameters()])


def gradient_under_autocast(model, x):
    y = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        return grad(y.sum(), [x, *model.parameters()])


def negative_bits(model, x):
    y = model(torch._neg_view(x))
    return y, grad(y, [x, model.weight], torch._neg_view(y.detach()))


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def retraced(model, x):
    """A graph of both passes, transformed in its turn."""
    graph = make_fx(lambda x: grad(model(x).square().sum(), x)[0])(x)
    return torch.func.jvp(graph, (x.detach(),), (x.detach(),)), grad(graph(x).sum(), x)


def fake(model, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        y = model(mode.from_tensor(x))
    return tuple(y.shape), y.stride()


USES = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](torch.ones(2, 4, 5, 5)),
    "vmap": lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
    "hessian": lambda model, x: torch.func.hessian(lambda s: model(x * s).square().sum())(
        x[0, 0, 0]
    ),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "zero tensor": lambda model, x: model(torch._efficientzerotensor(x.shape)),
    "meta": lambda model, x: tuple(model.to("meta")(x.to("meta")).shape),
    "double": lambda model, x: model.double()(x.double()),
    **{
        each.__name__: each
        for each in (
            *(forward_mode, forward_over_reverse, penalty, vmapped_gradients, under_autocast),
            *(gradient_under_autocast, negative_bits, flops, retraced, fake),
        )
    },
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_results_are_torchs(use, pair, images):
    model, original = pair
    assert_same(use(model, images), use(original, images))


@pytest.mark.parametrize("pair", ["eager"], indirect=True)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_they_stay_torchs_after_a_usual_call(use, pair, images):
    model, original = pair
    grad(model(images), images, torch.ones(2, 4, 5, 5))
    assert_same(use(model, images), use(original, images))


@pytest.mark.parametrize("pair", ["eager"], indirect=True)
def test_each_call_follows_the_autocast_of_its_moment(pair, images):
    for dtype in (torch.bfloat16, torch.float16, None, torch.float16) * 2:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_same(*(each(images) for each in pair))


@pytest.mark.parametrize("pair", ["eager"], indirect=True)
def test_a_usual_backward_pass_is_not_looked_up_again(pair, images, calls, monkeypatch):
    def gradients(model, context=contextlib.nullcontext):
        output = model(images)
        with context():
            return grad(output, [images, *model.parameters()], torch.ones(2, 4, 5, 5))

    model, expected = pair[0], gradients(pair[1])
    for context in (contextlib.nullcontext, ours.disabled, lambda: FlopCounterMode(display=False)):
        assert_same(gradients(model, context), expected)
    monkeypatch.setattr("convtune.torch.plans.backward", None)
    assert_same(gradients(model), expected)
    assert calls == {"fwd": 4, "bwd": 2, "wrw": 2}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_our_kernel_runs_unless_it_is_disabled(mode, pair, images, calls):
    model, original = pair
    with mode():
        with ours.disabled():
            assert_same(model(images), original(images))
        assert not calls
        assert_same(model(images), original(images))
    assert calls == {"fwd": 1}


CHANGES = {
    "stride": lambda layer: setattr(layer, "stride", (2, 1)),
    "padding mode": lambda layer: setattr(layer, "padding_mode", "reflect"),
    "bias": lambda layer: setattr(layer, "bias", None),
    "layout": lambda layer: layer.to(memory_format=torch.channels_last),
    "filter": lambda layer: setattr(layer.weight, "data", layer.weight.data[:, :, :2]),
}


@pytest.mark.parametrize("pair", ["eager"], indirect=True)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_may_change_after_calls_that_skipped_the_lookup(change, pair, images, calls):
    model, original = pair
    model(images)
    with pytest.MonkeyPatch.context() as patch:
        for module in "plans", "shortcut":
            patch.setattr(f"convtune.torch.{module}.plan_for", None)
        assert_same(model(images), original(images))
    for each in pair:
        change(each)
    assert_same(model(images), original(images))
    assert calls["fwd"] >= 2


def test_a_sparse_input_is_refused_as_torch_refuses_it(pair, images, calls):
    for each in pair:
        with pytest.raises(RuntimeError):
            each(images.to_sparse())
    assert not calls


def test_a_saved_export_runs_our_kernels(optimized, images, calls):
    model, original = optimized(nn.Conv2d(3, 4, 1))
    torch.export.save(torch.export.export(model, (images,)), file := io.BytesIO())
    torch.testing.assert_close(torch.export.load(file).module()(images), original(images))
    assert calls == {"fwd": 1}


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.fixture
def operands():
    """What `convtune.load`'s callable does with tensors, which needs no GPU."""
    problem = read_case("conv -n 1 -c 2 -H 3 -W 3 -k 2 -y 1 -x 1 -F 1").problem
    shapes = {"x": (1, 2, 3, 3), "w": (2, 2, 1, 1), "y": (1, 2, 3, 3)}
    given = {name: torch.ones(shape) for name, shape in shapes.items()}
    return Operands(problem, arrays_for("cpu")), given


def test_a_loaded_kernel_gets_copies_of_tensors_with_lazy_bits(operands):
    checker, given = operands
    given = {name: torch._neg_view(each) for name, each in given.items()}
    given["w"] = torch._efficientzerotensor(2, 2, 1, 1)
    buffers = checker.flatten(given, misfits := checker.misfits(given))
    assert [buffers[name].numpy().tolist() for name in "xw"] == [[-1] * 18, [0] * 4]
    buffers["y"].fill_(3)
    checker.write_back(buffers, given, misfits)
    assert_same(given["y"].resolve_neg(), torch.full((1, 2, 3, 3), 3.0))


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        torch._to_functional_tensor,
        freed,
        lambda y: y.to("meta"),
        lambda y: FakeTensorMode().from_tensor(y),
        lambda y: torch._efficientzerotensor(y.shape),
    ],
)
def test_a_loaded_kernel_refuses_tensors_that_have_no_memory(change, operands):
    checker, given = operands
    with pytest.raises(convtune.InputError, match=r"^y (must|is an output)"):
        checker.misfits(given | {"y": change(given["y"])})


def test_a_loaded_kernel_checks_again_what_may_differ_between_like_tensors(operands):
    checker, given = operands
    expected = {name: each.data_ptr() for name, each in given.items()}
    assert checker.addresses(given) == checker.addresses(given) == expected
    misaligned = torch.ones(19)[1:].view(1, 2, 3, 3)
    for x in misaligned, given["y"], freed(given["x"].clone()), torch._neg_view(given["x"]):
        assert checker.addresses(given | {"x": x}) is None
