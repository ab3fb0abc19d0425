"""Circuits in torch: training by gradients, and passes on a GPU. Importing this package imports torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs PyTorch, which comes with the deep extra: pip install '.[deep]' in a clone", name="torch"
    ) from error
