import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

import convtune

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

from convtune.torch.discovery import find_convolutions  # noqa: E402
from tests.support.command import convtune as command  # noqa: E402
from tests.support.tensors import assert_same, integers, our_kernels, results  # noqa: E402

pytestmark = pytest.mark.gpu

LAYER = "-n 8 -c 64 -H 14 -W 14 -k 128 -y 3 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC"
SEQUENCE = "convfp16 -n 4 -c 32 -H 1 -W 50 -k 16 -y 1 -x 3 -F 1 -I NCHW -f NCHW -O NCHW"
DIRECTIONS = ["bwd", "fwd", "wrw"]


@pytest.fixture(autouse=True)
def winners(monkeypatch, tmp_path_factory):
    """Tuned once, with no baseline, so that every winner is used."""
    database = tmp_path_factory.getbasetemp() / "torch-on-the-card.db"
    monkeypatch.setenv("CONVTUNE_DB", str(database))
    if not database.exists():
        tuned = convtune.tune([f"convfp16 {LAYER}", f"conv {LAYER} -F 1", SEQUENCE], max_trials=1)
        assert tuned.exit_code == 0, tuned.failures
    convtune.torch.refresh()
    torch.manual_seed(0)


def layer(dtype=torch.float16, channels=64):
    shapes = (8, channels, 14, 14), (128, 64, 3, 3)
    return [integers(*s, dtype=dtype, device="cuda", layout=torch.channels_last) for s in shapes]


def exactly(function, *arguments, **options):
    """In float64, since cuDNN may choose an algorithm that rounds even small integers."""
    wide = [each.detach().double().requires_grad_() for each in arguments]
    return tuple(each.half() for each in results(function, *wide, **options))


def directions(names):
    return sorted(name.split()[0] for name in names)


def test_every_direction_runs_our_kernel_under_autocast():
    # Two sets of tensors in turns, so that a launch which kept an address would show.
    for arguments in [layer(torch.float32), layer(torch.float32)] * 2:
        bias = integers(128, device="cuda")
        with torch.autocast("cuda", torch.float16), our_kernels() as names:
            found = results(convtune.torch.conv2d, *arguments, bias, padding="same")
        expected = exactly(F.conv2d, *arguments, bias, padding=1)
        assert_same(tuple(each.half() for each in found), expected)
        assert directions(names) == DIRECTIONS


def test_transposed_and_1d_calls_run_our_kernels():
    arguments = layer(channels=128)
    sequence = [
        integers(*s, dtype=torch.float16, device="cuda") for s in ((4, 32, 50), (16, 32, 3))
    ]
    with our_kernels() as names:
        transposed = results(convtune.torch.conv_transpose2d, *arguments, padding=1)
        output = convtune.torch.conv1d(*sequence)
    assert_same(transposed, exactly(F.conv_transpose2d, *arguments, padding=1))
    assert_same(output, exactly(F.conv1d, *sequence)[0])
    assert directions(names) == ["bwd", "fwd", "fwd", "wrw"]


def test_an_ieee_winner_serves_only_while_tf32_is_off(monkeypatch):
    arguments = layer(torch.float32)
    for allows_tf32 in True, False, True:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
        with our_kernels() as names:
            convtune.torch.conv2d(*arguments, padding=1)
        assert directions(names) == ([] if allows_tf32 else ["fwd"])


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_graph_holds_the_kernels_that_were_loaded_before_its_capture(is_warm):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        arguments = layer()
        results(convtune.torch.conv2d if is_warm else F.conv2d, *arguments, padding=1)
    with our_kernels() as names, torch.cuda.graph(graph, stream=stream):
        found = results(convtune.torch.conv2d, *arguments, padding=1)
    assert directions(names) == DIRECTIONS * is_warm
    for each in arguments:
        each.detach().neg_()
    graph.replay()
    torch.cuda.synchronize()
    expected = exactly(F.conv2d, *[each.detach() for each in arguments], padding=1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if is_warm else 1)


def test_a_bundle_is_loaded_inside_a_graphs_capture(monkeypatch, tmp_path):
    assert command("bundle", tmp_path / "winners").code == 0
    monkeypatch.setenv("CONVTUNE_BUNDLE", str(tmp_path / "winners"))
    monkeypatch.setenv("CONVTUNE_DB", str(tmp_path / "none.db"))
    arguments = [each.detach() for each in layer()]
    with our_kernels() as names, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = convtune.torch.conv2d(*arguments, padding=1)
    graph.replay()
    assert directions(names) == ["fwd"]
    assert_same(found, exactly(F.conv2d, *arguments, padding=1)[0])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_call_runs_our_kernels(mode):
    torch.compiler.reset()
    compiled = torch.compile(convtune.torch.conv2d, fullgraph=True, mode=mode)
    with our_kernels() as names:
        results(compiled, *layer(), padding=1)
    assert sorted(set(directions(names))) == DIRECTIONS
    for _ in range(3):
        arguments = layer()
        expected = exactly(F.conv2d, *arguments, padding=1)
        assert_same(results(compiled, *arguments, padding=1), expected)


def test_optimize_uses_what_it_measured_to_be_faster(tmp_path, monkeypatch):
    monkeypatch.setattr("convtune.torch.timing.slowdown", lambda *arguments: 0.5)
    model = torch.nn.Conv2d(3, 64, 7, 2, 3).cuda().to(memory_format=torch.channels_last)
    images = torch.randn(32, 3, 128, 128, device="cuda")
    original = copy.deepcopy(model)
    with torch.autocast("cuda", torch.float16):
        convtune.torch.optimize(model, images, max_trials=2, db=tmp_path / "own.db")
        with our_kernels() as names:
            found = model(images)
            found.float().square().mean().backward()
        torch.testing.assert_close(found, original(images), rtol=1e-2, atol=1e-2)
    choices = convtune.torch.choices(model)
    assert [each.problem.direction for each in choices] == ["fwd", "wrw"]
    faster = [each.problem.direction for each in choices if each.time_us < each.baseline_us]
    assert directions(names) == faster, "\n".join(map(str, choices))


def test_a_layer_that_was_given_back_keeps_our_kernel_for_graphs(monkeypatch):
    monkeypatch.setattr("convtune.torch.timing.slowdown", lambda *arguments: 1.5)
    monkeypatch.setattr("convtune.store.history.History.baseline_us", lambda *arguments: 1000.0)
    model = torch.nn.Conv2d(64, 128, 3, padding=1, bias=False).requires_grad_(False)
    images, model.weight.data = (each.detach() for each in layer())
    convtune.torch.optimize(model, images, max_trials=1)
    with our_kernels() as eager:
        model(images)
    with our_kernels() as captured, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(images)
    graph.replay()
    assert (eager, directions(captured)) == ([], ["fwd"])
    assert_same(found, exactly(F.conv2d, images, model.weight, padding=1)[0])
    assert [each.calls for each in convtune.torch.choices(model)] == [0]


def test_the_model_is_really_timed_with_both_passes(monkeypatch):
    monkeypatch.setattr("convtune.store.history.History.baseline_us", lambda *arguments: 1000.0)
    model = torch.nn.Conv2d(64, 128, 3, padding=1, bias=False)
    images, model.weight.data = layer()
    convtune.torch.optimize(model, images, max_trials=1)
    assert model.weight.grad is images.grad is None
    assert [each.calls for each in convtune.torch.choices(model)] == [0] * 3


def test_tf32_is_used_only_where_torch_would_use_it(monkeypatch):
    def math(groups=1):
        model = torch.nn.Conv2d(8, 8, 3, groups=groups).cuda()
        return find_convolutions(model, torch.ones(2, 8, 5, 5, device="cuda"))[0].problem.math

    assert (math(), math(groups=8)) == ("tf32", "ieee")
    for change in (
        lambda patch: patch.setattr(torch.backends.cudnn, "enabled", False),
        lambda patch: patch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda patch: patch.setenv("NVIDIA_TF32_OVERRIDE", "0"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert math() == "ieee"


def test_switching_cudnn_off_takes_effect_at_the_next_call():
    arguments = layer(torch.float32)
    convtune.torch.conv2d(*arguments, padding=1)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True), our_kernels() as names:
        convtune.torch.conv2d(*arguments, padding=1)
    assert directions(names) == ["fwd"]  # Only the `ieee` problem has a winner.


def test_tensors_with_lazy_bits_give_torchs_results():
    input, weight = layer()

    def penalty(function, input, weight):
        output = function(torch._neg_view(input), weight, padding=1)
        (gradient,) = torch.autograd.grad(output.abs().sum(), input, create_graph=True)
        return output, *torch.autograd.grad((gradient * 2**-12).sum(), (input, weight))

    expected = penalty(F.conv2d, input.double(), weight.double())
    found = penalty(convtune.torch.conv2d, input, weight)
    torch.testing.assert_close(found, tuple(each.half() for each in expected), atol=0.1, rtol=0.01)
    output = convtune.torch.conv2d(input, weight, padding=1)
    (gradient,) = torch.autograd.grad(output.abs().sum(), input, create_graph=True)
    gradient.sum().backward()
    assert not input.grad.any()


def test_a_loaded_kernel_reads_the_values_of_tensors_with_lazy_bits():
    convolve = convtune.load(f"convfp16 {LAYER} -F 1")
    input, weight = (each.detach() for each in layer())
    expected = exactly(F.conv2d, input, weight, padding=1)[0].detach()
    output = torch.empty_like(expected, memory_format=torch.channels_last)
    assert_same(convolve(torch._neg_view(input), weight, output), -expected)
    zeros = torch._efficientzerotensor(input.shape, dtype=input.dtype, device="cuda")
    assert not convolve(zeros, weight, output).any()
    with pytest.raises(convtune.InputError, match="ordinary tensor"):
        convolve(input.to_sparse(), weight, output)


def test_an_exported_graph_follows_autocast():
    model = torch.nn.Conv2d(64, 128, 3, padding=1, bias=False)
    images, model.weight.data = (each.detach() for each in layer(torch.float32))
    convtune.torch.routing.route(model)
    exported = torch.export.export(model, (images,)).module()
    with torch.autocast("cuda", torch.float16), our_kernels() as names:
        found = exported(images)
    assert_same(found, exactly(F.conv2d, images, model.weight, padding=1)[0])
    assert directions(names) == ["fwd"]


def test_a_thread_that_has_no_context_launches():
    convolve = convtune.load(f"convfp16 {LAYER} -F 1")
    input, weight = (each.detach() for each in layer())
    expected = exactly(F.conv2d, input, weight, padding=1)[0].detach()
    output = torch.empty_like(expected, memory_format=torch.channels_last)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(convolve, input, weight, output).result(), expected)


@pytest.mark.skipif(bool(torch.version.hip), reason="it calls CUDA's driver library")
@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_a_launch_keeps_its_place_on_the_stream_while_another_context_is_current(stream):
    convolve = convtune.load(f"convfp16 {LAYER} -F 1")
    input, weight = (each.detach() for each in layer())
    expected = exactly(F.conv2d, input, weight, padding=1)[0].detach()
    output = torch.empty_like(expected, memory_format=torch.channels_last)
    cuda, other, late = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), torch.zeros_like(input)
    assert cuda.cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
    cuda.cuCtxPopCurrent_v2(None)
    torch.cuda.synchronize()
    with torch.cuda.stream(getattr(torch.cuda, stream)()):
        convolve(late, weight, output)
        torch.cuda._sleep(10**8)
        late.copy_(input)
        assert cuda.cuCtxPushCurrent_v2(other) == 0
        try:
            convolve(late, weight, output)
        finally:
            cuda.cuCtxPopCurrent_v2(None)
        assert_same(output, expected)
    cuda.cuCtxDestroy_v2(other)


def test_data_parallel_layers_are_found():
    model = torch.nn.DataParallel(torch.nn.Conv2d(3, 4, 3).cuda(), device_ids=[0, 0])
    with torch.no_grad():
        found = find_convolutions(model, torch.ones(5, 3, 8, 8, device="cuda"))
    assert sorted((use.layer, use.problem.batch) for use in found) == [("module", 2), ("module", 3)]
