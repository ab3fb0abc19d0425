import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn. Without torch, or without a GPU, the test is skipped."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param
