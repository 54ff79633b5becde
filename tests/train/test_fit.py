"""The training loop."""

import copy
import io
import math
import sys
from collections import UserDict
from functools import partial

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn, optim
from faltung.data import DataLoader, TensorDataset
from faltung.train import _progress, accuracy, evaluate
from support import assert_close, assert_equal


def problem(count=50):
    """Which of two channels is the larger on average?"""
    x = ft.randn(count, 2, 8)
    return DataLoader(TensorDataset(x, x.mean(2).argmax(1)), 16)


def network():
    layers = nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))


def fit(model, loader, epochs, **options):
    optimizer = optim.Adam(model.parameters(), 0.05)
    return ft.fit(model, loader, F.cross_entropy, optimizer, epochs, **options)


def test_fit_is_the_usual_loop():
    model, loader = network(), problem()
    twin = copy.deepcopy(model)
    optimizer = optim.SGD(model.parameters(), 0.5)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    history = ft.fit(
        model, loader, F.cross_entropy, optimizer, 2, scheduler=schedule, max_grad_norm=0.1
    )

    losses = [0, 0]
    for epoch, rate in enumerate([0.5, 0.25]):
        for x, y in loader:
            twin.zero_grad()
            loss = F.cross_entropy(twin(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optim.SGD(twin.parameters(), rate).step()
            losses[epoch] += loss.item() * len(x) / 50
    assert history == {"loss": pytest.approx(losses), "lr": [0.5, 0.25]}
    assert_equal(model[0].weight, twin[0].weight)


def test_a_model_learns_and_is_validated(device, capsys):
    model, held_out = network().to(device), problem(100)
    history = fit(model, problem(200), 8, validation=held_out, metrics=["accuracy"])
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    assert history["val_accuracy"][-1] > 0.85
    assert model[1].num_batches_tracked.item() == 8 * 13
    assert evaluate(model, held_out, metrics="accuracy") == {
        "accuracy": history["val_accuracy"][-1]
    }
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 8
    assert lines[-1].startswith("epoch 8/8  loss 0.")


def test_a_layer_frozen_with_eval_stays_frozen():
    model = network()
    model[1].eval()
    fit(model, problem(), 2, validation=problem())
    assert model.training
    assert model[1].num_batches_tracked.item() == 0


def test_patience_stops_the_run_and_the_best_weights_return():
    model, weights = network(), []
    scores = iter([math.nan, 1, 3, 2, 3, 9])
    history = fit(
        model,
        [next(iter(problem()))],
        9,
        metrics={"score": lambda *_: next(scores)},
        monitor="score",
        mode="max",
        patience=2,
        keep_best=True,
        callback=lambda _: weights.append(model[0].weight.clone()),
    )
    assert (history.epochs, history.best_epoch, history.stopped_early) == (5, 2, True)
    assert_equal(model[0].weight, weights[2])


def test_schedules_step_at_their_own_pace():
    model, loader = network(), problem()
    optimizer = optim.SGD(model.parameters(), 1)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    history = ft.fit(model, loader, lambda y, _: y.sum() * 0, optimizer, 4, scheduler=schedule)
    assert history["lr"] == [1, 1, 0.5, 0.25]
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
    ft.fit(model, loader, F.cross_entropy, optimizer, 2, scheduler=schedule)
    assert schedule.last_epoch == 8


def test_several_inputs_and_a_target_of_parts():
    model = nn.CosineSimilarity()
    batches = [(ft.ones(3, 2), ft.ones(3, 2), {"wanted": ft.zeros(3)})]
    losses = evaluate(model, batches, lambda output, target: F.l1_loss(output, target["wanted"]))
    assert losses == {"loss": pytest.approx(1)}


def test_accuracy_of_classes_probabilities_and_logits():
    scores = ft.tensor([[2.0, 1], [0, 1], [3, 1], [0, 5]])
    assert accuracy(scores, ft.tensor([0, 1, 1, 1])).item() == 0.75
    assert accuracy(scores, ft.tensor([[0.9, 0.1]] * 4)).item() == 0.5
    assert accuracy(ft.tensor([[2.0], [-1], [0.1], [3]]), ft.tensor([1, 0, 0, 1])).item() == 0.75
    with pytest.raises(ValueError, match="does not match"):
        accuracy(scores, ft.zeros(4, 1))


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (255, nn.CrossEntropyLoss(ignore_index=255)),
        (0, nn.NLLLoss(ignore_index=0)),
        (0, partial(F.cross_entropy, ignore_index=0)),
        (-100, F.cross_entropy),
    ],
)
def test_ignored_labels_count_for_nothing_however_the_batches_fall(ignored, loss, device):
    scores, labels = ft.randn(6, 3, 5), ft.randint(1, 3, (6, 5))
    labels[0], labels[1, 1:], labels[4, :2] = ignored, ignored, ignored
    right = (scores.argmax(1) == labels)[labels != ignored].double().mean().item()
    expected = pytest.approx({"loss": loss(scores, labels).item(), "accuracy": right}, rel=1e-5)
    model = nn.PReLU(init=1).to(device)
    for size in 1, 4, 6:
        loader = DataLoader(TensorDataset(scores, labels), size)
        assert evaluate(model, loader, loss, "accuracy") == expected
        history = ft.fit(model, loader, loss, optim.SGD(model.parameters(), 0), metrics=[accuracy])
        assert {name: history[name][0] for name in ("loss", "accuracy")} == expected


def test_accuracy_leaves_out_what_is_no_class():
    scores = ft.tensor([[1.0, 0], [0, 1], [1, 0], [1, 0]])
    assert accuracy(scores, ft.tensor([0, 0, 2, -1])).item() == 0.5
    assert accuracy(scores, ft.tensor([0, 1, 1, 1]), ignore_index=1).item() == 1
    assert accuracy(ft.tensor([1.0, -1, -1]), ft.tensor([1, 0, 255]), 255).item() == 1
    nothing = evaluate(nn.Identity(), [(scores, ft.full((4,), 255))], metrics="accuracy")
    assert math.isnan(nothing["accuracy"])


@pytest.mark.parametrize(
    ("sample", "keys"),
    [
        (lambda x, y: {"image": x, "mask": y}, None),
        (lambda x, y: UserDict(label=y, signal=x, path="a.wav"), None),
        (lambda x, y: {"class": y, "index": 7, "signal": x}, ("signal", "class")),
    ],
)
def test_batches_that_are_dicts_train_as_pairs_do(sample, keys):
    model, pairs = network(), problem()
    dicts = DataLoader([sample(x, y) for x, y in pairs.dataset], 16)
    expected = fit(copy.deepcopy(model), pairs, 2, validation=pairs)
    assert fit(model, dicts, 2, validation=dicts, keys=keys) == expected
    assert evaluate(model, dicts, F.cross_entropy, keys=keys) == {"loss": expected["val_loss"][-1]}


def test_inputs_in_a_dict_go_to_the_arguments_of_their_names():
    class Difference(nn.Module):
        def forward(self, after, before):
            return after - before

    batch = {"before": ft.ones(1), "y": ft.full((1,), 2.0), "after": ft.full((1,), 3.0)}
    assert evaluate(Difference(), [batch], F.l1_loss) == {"loss": 0}


@pytest.mark.parametrize("interrupted_at", range(4))
@pytest.mark.parametrize("training", [False, True])
def test_an_interrupt_leaves_every_layer_in_its_mode(training, interrupted_at):
    class Interrupting(nn.Identity):
        def train(self, mode=True):
            if next(calls) == interrupted_at:
                raise KeyboardInterrupt
            return super().train(mode)

    model, calls = network().train(training), iter(range(99))
    model[1].eval()
    model.insert(1, Interrupting())
    with pytest.raises(KeyboardInterrupt):
        fit(model, problem(), 2, validation=problem())
    assert [m.training for m in model.modules()] == [True, True, True, not training, *[True] * 3]
    assert ft.is_grad_enabled()


def test_a_terminal_gets_a_bar_and_silence_can_be_asked_for(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_DRAWINGS", 0)
    fit(network(), problem(), 1, progress=False)
    assert not sys.stderr.getvalue()
    fit(network(), problem(), 1)
    fit(network(), iter(problem()), 1)
    assert "\repoch 1/1  [##########..........] 2/4" in sys.stderr.getvalue()
    assert "\repoch 1/1  batch 2  loss" in sys.stderr.getvalue()


def test_the_plot_has_a_panel_for_each_quantity(tmp_path):
    name = r"cost in $\frac$"
    history = fit(network(), problem(), 2, validation=problem(), metrics={name: accuracy})
    figure = history.plot(tmp_path / "history.png")
    assert [panel.get_title() for panel in figure.axes] == ["loss", name]
    assert list(figure.axes[0].lines[1].get_ydata()) == history["val_loss"]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "used up", {"loader": iter([])}),
        (ValueError, "no samples", {"loader": []}),
        (TypeError, r"\(input, target\)", {"loader": [ft.ones(2, 2, 8)]}),
        (ValueError, "name them", {"loader": [dict.fromkeys("abc", ft.ones(2, 2, 8))]}),
        (ValueError, "name them", {"loader": [dict.fromkeys(["x", "y", "label"], ft.ones(2))]}),
        (ValueError, r"not \['y'\]", {"loader": [{"x": ft.ones(2)}], "keys": ["x", "y"]}),
        (TypeError, "a dict", {"keys": ["x", "y"]}),
        (TypeError, "keys must list", {"keys": "label"}),
        (ValueError, "monitor", {"monitor": "val_loss"}),
        (ValueError, "mode", {"metrics": {"f1": accuracy}, "monitor": "f1"}),
        (ValueError, "taken", {"metrics": {"loss": accuracy}}),
        (ValueError, "one number", {"metrics": [lambda output, _: output]}),
        (ValueError, "patience", {"patience": 0}),
    ],
)
def test_bad_arguments(error, message, options):
    with pytest.raises(error, match=message):
        fit(network(), **{"loader": problem(), "epochs": 2} | options)


@pytest.mark.parametrize(("length", "is_fused"), [(1 << 12, False), (1 << 17, True)])
def test_a_large_batch_runs_fused_and_learns_the_same(length, is_fused):
    model = nn.Sequential(nn.Conv1d(1, 32, 3, padding=1), nn.BatchNorm1d(32), nn.Conv1d(32, 1, 1))
    plain, x = copy.deepcopy(model), ft.randn(2, 1, length)
    with ft.profile() as times:
        ft.fit(model, [(x, x)], F.mse_loss, optim.SGD(model.parameters(), 0.1), progress=False)
    assert any(step.name.endswith(("bands", "slices")) for step in times.steps) == is_fused
    F.mse_loss(plain(x), x).backward()
    optim.SGD(plain.parameters(), 0.1).step()
    for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(got, expected)
