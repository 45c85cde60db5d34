import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def calls():
    """How often the counting kernel ran in each direction. No earlier test's choices remain."""
    import torch

    import convtune.torch
    from convtune.solvers.base import DEFINED
    from tests.support.numpy_kernels import CALLS, COUNTING

    torch.manual_seed(0)
    convtune.torch.refresh()
    CALLS.clear()
    others, DEFINED[:] = DEFINED[:], [COUNTING]
    yield CALLS
    DEFINED[:] = others


@pytest.fixture
def store_winners():
    """Makes the counting kernel the stored winner of all that a model or function computes."""
    import torch

    import convtune.torch
    from convtune.torch.discovery import find_convolutions
    from tests.support.numpy_kernels import store_winner

    def store(function, *arguments, only=("fwd", "bwd", "wrw"), baseline_us=20, **options):
        model = function
        if not isinstance(function, torch.nn.Module):
            model = torch.nn.Module()
            model.forward = lambda *arguments: function(*arguments, **options)
        problems = {use.problem for use in find_convolutions(model, arguments)}
        for problem in problems:
            if problem.direction in only:
                store_winner(problem, baseline_us=baseline_us, threads=torch.get_num_threads())
        convtune.torch.refresh()
        return problems

    return store
