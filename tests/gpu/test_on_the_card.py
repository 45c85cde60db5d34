import textwrap

import pytest

import convtune as api
from tests.support.command import LOG_ON, ROOT, convtune, paste

pytestmark = pytest.mark.gpu

LAYER = "convfp16 -n 8 -c 64 -H 14 -W 14 -k 128 -y 3 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC"

PLUGIN = """
    import torch, triton, triton.language as tl
    import convtune

    @triton.jit
    def store_at(y, offset):
        tl.store(y + offset, 0.0)

    @triton.jit
    def spin(flag):
        while tl.load(flag, volatile=True) == 0:
            pass

    @convtune.kernel(device="gpu", space={"fault": ["illegal", "none", "hang", "waits"]})
    def on_card(problem, config, x, w, y):
        if config["fault"] == "illegal":
            store_at[(1,)](y, 1 << 44)
        if config["fault"] == "hang":
            spin[(1,)](torch.zeros(1, dtype=torch.int32, device=y.device))
        if config["fault"] == "waits":
            x.sum().item()
        columns = torch.nn.functional.unfold(x.double(), 3, padding=1)
        y.copy_((w.double().flatten(1) @ columns).reshape(y.shape))
"""


def test_an_illegal_access_or_a_hang_costs_one_config(tmp_path):
    plugin = tmp_path / "on_card.py"
    plugin.write_text(textwrap.dedent(PLUGIN))
    flags = ["--plugin", plugin, "--solver", "on_card", "--timeout", 10, "--json"]
    tuned = convtune("tune", "--conv-config", f"{LAYER} -F 1", *flags)
    trials = {each["perf_config"]["fault"]: each for each in tuned.problem["trials"]}
    statuses = {fault: trial["status"] for fault, trial in trials.items()}
    assert statuses == {"illegal": "crash", "none": "pass", "hang": "timeout", "waits": "pass"}
    assert "illegal" in trials["illegal"]["detail"]
    assert trials["waits"]["time_us"] > 0
    assert tuned.code == 1


@pytest.mark.hopper
def test_the_race_cannot_win_and_its_repro_fails_again():
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("the race is Triton 3.6's")
    example = ROOT / "examples" / "tma_race"
    flags = ["--plugin", f"{example}.py", "--solver", "tma_race", "--json"]
    tuned = convtune("tune", "--workload", f"{example}.txt", *flags)
    wide, narrow = tuned.json["problems"]
    racing = {"images": 32, "side": 2, "block_n": 256, "warps": 8, "stages": 3}
    also_racing = {**racing, "block_n": 128, "warps": 4}
    rarely_racing = {"images": 2, "side": 8, "block_n": 64, "warps": 4, "stages": 3}
    wrong = [each for each in wide["trials"] if each["status"] == "wrong"]
    assert racing in [each["perf_config"] for each in wrong]
    assert wide["best"]["perf_config"] not in (racing, also_racing)
    assert narrow["best"]["perf_config"] != rarely_racing
    again = paste(next(each["repro"] for each in wrong if each["perf_config"] == racing), "--json")
    assert (again.code, again.problem["trials"][0]["status"]) == (1, "wrong")


def test_tuning_gives_a_winner_and_a_baseline_in_each_direction():
    tuned = convtune("tune", "--conv-config", LAYER, "--max-trials", 4, "--baseline", "--json")
    assert tuned.code == 0, tuned.stderr
    assert "device gpu:0" in tuned.stderr
    assert [bool(each["baseline_us"]) for each in tuned.json["problems"]] == [True] * 3


def test_the_reference_can_be_computed_on_the_cpu():
    assert convtune("run", "--conv-config", f"{LAYER} -F 4", "-pv").code == 0


@pytest.mark.parametrize("direction", [1, 2, 4])
def test_a_loaded_kernel_replays_in_a_cuda_graph(direction):
    import torch

    def tensor(*shape):
        values = torch.randint(-1, 2, shape, device="cuda").half()
        return values.contiguous(memory_format=torch.channels_last)

    x, w, y = tensor(8, 64, 14, 14), tensor(128, 64, 3, 3), tensor(8, 128, 14, 14)
    conv = api.load(f"{LAYER} -F {direction}")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = conv(x, w, y)
    wide_x, wide_w = x.double().requires_grad_(), w.double().requires_grad_()
    forward = torch.nn.functional.conv2d(wide_x, wide_w, padding=1)
    gradients = torch.autograd.grad(forward, (wide_x, wide_w), y.double())
    result.fill_(torch.nan)
    graph.replay()
    assert torch.equal(result, {1: forward, 2: gradients[0], 4: gradients[1]}[direction].half())


@pytest.mark.hopper
def test_emulated_fp32_is_as_close_as_fp32_and_passes_infinity_and_nan_on():
    import torch

    line = "conv -n 4 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -F 1"
    emulated, scalar = (api.load(line, solver=name) for name in ("bf16x6", "igemm"))
    x, w = torch.randn(4, 64, 14, 14, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    y = torch.empty(4, 64, 12, 12, device="cuda")
    for scale in (1e-30, 1, 1e20, 1e30):
        right = torch.nn.functional.conv2d((x * scale).double(), w.double())
        errors = [(conv(x * scale, w, y) - right).norm() for conv in (emulated, scalar)]
        # The largest results come from the repair launch, which is one plain sum in fp32.
        assert errors[0] <= (errors[1] if scale < 1e30 else 2**-20 * right.norm())
    w[:, 1] = w[:, 1].clamp(-0.9, 0.9)
    x[0, 0, 5, 5], x[1, 0, 5, 5], x[2, 1, 5, 5] = torch.inf, torch.nan, torch.finfo().max
    w[0, 0, 1, 1] = -torch.inf
    results = [conv(x, w, y.clone()) for conv in (emulated, scalar)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-6, equal_nan=True)


def test_a_built_in_winner_meets_every_check_again_only_on_other_data(tmp_path):
    def phase_of_winner(*flags):
        arguments = ["--conv-config", f"{LAYER} -F 1", "--max-trials", 1, *flags]
        return convtune("tune", *arguments, env=LOG_ON).stderr.rpartition("phase=")[2].split()[0]

    phases = [phase_of_winner(), phase_of_winner(), phase_of_winner("--seed", 1)]
    assert phases == ["soak", "unchanged", "stored"]
