from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of reference cases and benchmark data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder
