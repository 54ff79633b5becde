"""Runs that are stopped and resumed."""

import signal

import pytest

import faltung as ft
from faltung import nn, optim
from support import run_python

# Draws on every source of randomness, and sends itself SIGNAL at the batch numbered AFTER.
SCRIPT = """
    import hashlib, os, random, signal
    import numpy as np
    import faltung as ft
    from faltung import nn

    # A job in the background of a shell starts out ignoring this signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def count_down(left=[int(os.environ["AFTER"])]):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    def noisy(samples):
        x, y = ft.data.default_collate(samples)
        return x + random.random() + np.random.randn(), y

    def loss(output, target):
        count_down()
        return nn.functional.cross_entropy(output, target)

    ft.manual_seed(0), random.seed(0), np.random.seed(0)
    samples = ft.data.TensorDataset(ft.randn(24, 2, 6), ft.randint(3, (24,)))
    loader = ft.data.DataLoader(
        samples, 8, True, collate_fn=noisy, generator=ft.Generator(),
        num_workers=int(os.environ["WORKERS"]), multiprocessing_context="fork",
    )
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3)
    )
    optimizer = ft.optim.AdamW(model.parameters())
    history = ft.fit(
        model, loader, loss, optimizer, 5, validation=[samples[:]], keep_best=True,
        scheduler=ft.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 15), checkpoint="runs/state",
    )
    weights = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
    print(history, history.best_epoch, hashlib.sha256(weights).hexdigest())
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_killed_or_interrupted_run_resumes_to_the_same_bits(tmp_path, workers):
    def run(after=0, sent=0):
        settings = {"AFTER": str(after), "SIGNAL": str(int(sent)), "WORKERS": workers}
        return run_python(SCRIPT, check=not sent, cwd=tmp_path, **settings)

    expected = run().stdout
    assert run().stdout == expected
    (tmp_path / "runs/state").unlink()
    assert run(6, signal.SIGKILL).returncode == -signal.SIGKILL
    assert run(12, signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")
    resumed = run()
    assert resumed.stderr.startswith("epoch 4/5")
    assert resumed.stdout == expected


def fit(path, epochs, **options):
    model, batches = nn.Linear(1, 1), [(ft.ones(1, 1), ft.ones(1, 1))]
    optimizer = optim.SGD(model.parameters(), 0)
    return ft.fit(model, batches, nn.MSELoss(), optimizer, epochs, checkpoint=path, **options)


def test_a_finished_run_can_be_extended_but_one_that_stopped_early_stays_so(tmp_path):
    assert fit(tmp_path / "run", 1).epochs == 1
    for _ in range(2):
        history = fit(tmp_path / "run", 9, patience=2)
        assert (history.epochs, history.stopped_early) == (3, True)


def test_another_file_is_refused_and_left_alone(tmp_path):
    ft.save({"weights": ft.ones(1)}, tmp_path / "weights")
    fit(tmp_path / "run", 1)
    for name, message in ("weights", "no checkpoint of fit"), ("run", "another run"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=message):
            fit(tmp_path / name, 2, metrics="accuracy")
        assert (tmp_path / name).read_bytes() == before
