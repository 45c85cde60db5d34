"""Tensors and comparisons for the tests of convtune.torch."""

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
