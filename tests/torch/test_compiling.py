import pytest
import torch
import torch.nn.functional as F

import convtune.torch as ours
from tests.support.tensors import assert_same, integers, results

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore::DeprecationWarning")

EACH_ONCE = {"fwd": 1, "bwd": 1, "wrw": 1}


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()


def network(library):
    def run(input, first, bias, second, third):
        hidden = library.conv2d(input, first, bias, padding="same")
        hidden = library.conv_transpose2d(hidden, second, None, [2, 1], 1, (1, 0))
        return library.conv1d(hidden[0, :, 0], third, padding="valid", groups=3)

    return run


def network_arguments(batch=2):
    input = integers(batch, 4, 5, 6, layout=torch.channels_last)
    return input, integers(6, 4, 2, 3), integers(6), integers(6, 3, 3, 3), integers(3, 1, 2)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_one_graph_holds_our_operator_in_both_passes(is_tuned, store_winners, calls):
    arguments = network_arguments()
    if is_tuned:
        store_winners(network(F), *arguments)
    compiled = torch.compile(network(ours), fullgraph=True, backend="aot_eager")
    assert_same(results(compiled, *arguments), results(network(F), *arguments))
    assert calls == (dict.fromkeys(EACH_ONCE, 3) if is_tuned else {})


def test_a_graph_of_dynamic_sizes_finds_the_winner_of_each(store_winners, calls):
    weight, options = integers(4, 6, 3, 3), {"stride": (2, 1), "groups": 2}
    store_winners(F.conv_transpose2d, integers(3, 4, 5, 7), weight, **options)
    compiled = torch.compile(
        ours.conv_transpose2d, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for batch, expected_calls in (2, {}), (3, EACH_ONCE):
        arguments = integers(batch, 4, 5, 7), weight
        assert_same(
            results(compiled, *arguments, **options),
            results(F.conv_transpose2d, *arguments, **options),
        )
        assert calls == expected_calls


def test_inductor_accepts_the_strides_of_every_result(store_winners, calls):
    arguments = integers(2, 4, 5, 6, layout=torch.channels_last), integers(6, 4, 3, 3)
    store_winners(F.conv2d, *arguments)
    compiled = torch.compile(ours.conv2d, fullgraph=True)
    assert_same(results(compiled, *arguments), results(F.conv2d, *arguments))
    assert calls == EACH_ONCE


def test_autocast_is_compiled_too(store_winners, calls):
    arguments = integers(2, 4, 5, 6), integers(6, 4, 3, 3), integers(6)
    compiled = torch.compile(ours.conv2d, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        store_winners(F.conv2d, *arguments)
        assert_same(results(compiled, *arguments), results(F.conv2d, *arguments))
    assert calls == EACH_ONCE


@pytest.mark.parametrize("is_tuned", [True, False])
@pytest.mark.parametrize(
    ("input_layout", "weight_layout", "batch"),
    [
        (torch.channels_last, torch.contiguous_format, 2),
        (torch.contiguous_format, torch.channels_last, 1),
        (torch.contiguous_format, torch.contiguous_format, 0),
    ],
)
def test_the_operators_pass_torchs_checks(
    input_layout, weight_layout, batch, is_tuned, store_winners
):
    input = integers(batch, 4, 5, 6, layout=input_layout)
    weight = integers(6, 4, 2, 3, layout=weight_layout)
    if is_tuned:
        store_winners(F.conv2d, input, weight, padding="same")
    geometry = ([1, 1], None, [1, 1], False, [0, 0], 1)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    operators = torch.ops.convtune
    forward = (input, weight, integers(6), *geometry)
    torch.library.opcheck(operators.convolution, forward, test_utils=checks)
    tensors = (each.detach() for each in (integers(batch, 6, 5, 6), input, weight))
    backward = (*tensors, [True, True, True], *geometry)
    torch.library.opcheck(operators.convolution_backward, backward, test_utils=checks)
