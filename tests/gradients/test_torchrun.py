"""Adam on workers that torchrun starts on this machine. Each of them runs this file as a script."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import credalpc as cp


def fits(folder, device, interrupted):
    """The parameters and counts of a plain, an integral and a resumed circuit."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=107)
    X = np.where(rng.random((107, 4)) < 0.1, np.nan, rng.normal(y[:, None], 1, (107, 4)))
    # 97 rows are trained on, so the last batch has none for a second worker.
    adam = cp.Adam(3, 16, device=device, dropout=0.1)
    hybrid = cp.Adam(2, 16, discriminative=0.5, device=device)
    classifier = cp.CredalClassifier(cp.PIC(cp.HCLT(4), width=8), hybrid, epsilon=0.1, novelty_threshold=None)
    circuits = [classifier.set_params(random_state=0).fit(X, y).circuit_]
    # At this rate an earlier epoch is the best, and only the first worker has kept it.
    circuits.append(cp.Adam(3, 16, 3.0, device=device, restart=1).fit(cp.HCLT(1), X, random_state=0))
    structure = cp.RatSPN(1, 2, 2)
    data = structure.read(X)
    if interrupted:
        adam.set_params(checkpoint=folder / f"checkpoints{os.environ['RANK']}")
        with pytest.raises(ZeroDivisionError):
            failing = replace(data, progress=lambda task, done, total: 1 / (done - 10))
            structure.learn(failing, np.random.default_rng(0), adam)
    circuits.append(structure.learn(data, np.random.default_rng(0), adam))
    return np.concatenate([part for own in circuits for part in (own.layout.parameters, own.layout.counts)])


def work(folder, device):
    np.save(folder / f"{os.environ['RANK']}.npy", fits(folder, device, interrupted=True))
    if os.environ["WORLD_SIZE"] != "1":
        with pytest.raises(cp.DataError, match="same fixed random_state"):
            cp.Adam(1, device=device).fit(cp.Circuit(cp.Gaussian("x")), [[0.0], [1.0]])


def test_workers_end_where_one_process_does(tmp_path, device):
    import torch

    workers, expected = (
        min(2, torch.cuda.device_count()) if device == "cuda" else 2,
        fits(tmp_path, device, False),
    )
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}", *local]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    sockets = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    result = subprocess.run(
        [*command, __file__, tmp_path, device], capture_output=True, text=True, env=os.environ | sockets
    )
    assert result.returncode == 0, result.stderr
    first, *others = (np.load(tmp_path / f"{rank}.npy") for rank in range(workers))
    np.testing.assert_allclose(first, expected, rtol=1e-3, atol=1e-4)
    for other in others:
        np.testing.assert_array_equal(other, first)
    assert [path.name for path in tmp_path.glob("checkpoints*")] == ["checkpoints0"]


if __name__ == "__main__":
    work(Path(sys.argv[1]), sys.argv[2])
