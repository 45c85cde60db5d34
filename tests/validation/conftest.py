import pytest

from convtune.validation.arrays import arrays_for

KINDS = [
    pytest.param(None, id="numpy"),
    pytest.param("cpu", id="torch"),
    pytest.param("cuda:0", id="gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(params=KINDS)
def arrays(request):
    if request.param:
        pytest.importorskip("torch")
    return arrays_for(request.param)
