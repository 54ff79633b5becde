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
    notice, first_epoch, _ = resumed.stderr.splitlines()
    assert notice.startswith(
        "fit: resumed model, optimizer, scheduler from runs/state after epoch 3"
    )
    assert "checkpoint's" not in notice
    assert first_epoch.startswith("epoch 4/5")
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


def scheduled(lr=0.5, gamma=0.5, kind=optim.SGD, **options):
    """The arguments of `fit`."""
    model = nn.Linear(1, 1)
    optimizer = kind(model.parameters(), lr, **options)
    return {
        "model": model,
        "loader": [(ft.ones(1, 1), ft.ones(1, 1))] * 2,
        "loss": nn.MSELoss(),
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, gamma),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.01}, "lr is the checkpoint's 0.25, not 0.01"),
        ({"weight_decay": 0.1}, "weight_decay is the checkpoint's 0, not 0.1"),
        ({"gamma": 0.9}, "gamma of the scheduler is the checkpoint's 0.5, not 0.9"),
    ],
)
def test_a_setting_that_the_checkpoint_overrides_is_named(tmp_path, capsys, change, message):
    path = tmp_path / "run"
    ft.fit(**scheduled(), checkpoint=path)
    assert "resumed" not in capsys.readouterr().err
    ft.fit(**scheduled(**change), checkpoint=path)
    notice = capsys.readouterr().err
    assert "after epoch 1, at learning rate 0.25" in notice
    assert message in notice
    with pytest.warns(UserWarning, match=message):
        history = ft.fit(**scheduled(**change), epochs=2, checkpoint=path, progress=False)
    assert history["lr"] == [0.5, 0.25]
    ft.fit(**scheduled(), epochs=3, checkpoint=path, progress=False)
    assert not capsys.readouterr().err


def test_what_a_schedule_did_is_not_taken_for_a_new_setting(tmp_path, capsys):
    run = scheduled() | {"checkpoint": tmp_path / "run", "schedule_every": "batch"}
    for epochs in 1, 2:
        ft.fit(**run, epochs=epochs)
    run["scheduler"].step()  # as in an epoch that was interrupted
    assert ft.fit(**run, epochs=3)["lr"] == [1 / 2, 1 / 8, 1 / 32]
    assert "checkpoint's" not in capsys.readouterr().err


def test_a_checkpoint_without_its_first_settings_resumes(tmp_path, capsys):
    ft.fit(**scheduled(), checkpoint=(path := tmp_path / "run"))
    ft.save({key: part for key, part in ft.load(path).items() if key != "first_settings"}, path)
    for lr in 0.5, 0.01:
        ft.fit(**scheduled(lr), checkpoint=path)
        assert ("lr is the checkpoint's" in capsys.readouterr().err) == (lr != 0.5)


def test_a_checkpoint_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    ft.fit(**scheduled(momentum=0.5), checkpoint=tmp_path / "run")
    run = scheduled(kind=optim.Adam)
    weight = run["model"].weight.item()
    with pytest.raises(ValueError, match=r"(?s)another optimiser.*while resuming"):
        ft.fit(**run, checkpoint=tmp_path / "run")
    assert run["model"].weight.item() == weight
