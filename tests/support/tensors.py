"""Tensors and comparisons for the tests of convtune.torch."""

from contextlib import contextmanager

import torch


def integers(*shape, dtype=torch.float32, device="cpu", layout=torch.contiguous_format):
    """Values whose sums are exact in any order."""
    values = torch.randint(-2, 3, shape, device=device).to(dtype)
    return values.contiguous(memory_format=layout).requires_grad_()


def results(function, *arguments, **options):
    """The output, and the gradient of each argument that needs one."""
    output = function(*arguments, **options)
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    pattern = torch.arange(output.numel(), device=output.device) % 5 - 2
    return output, *torch.autograd.grad(output, leaves, pattern.to(output).reshape(output.shape))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@contextmanager
def our_kernels():
    """A list that then holds "DIRECTION SOLVER" for each kernel of ours that the profiler saw."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    ours = (event.name.partition("convtune::")[2] for event in profile.events())
    names += [name for name in ours if " " in name]
