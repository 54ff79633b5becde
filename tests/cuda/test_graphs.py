"""`cuda.graph`: a step that is launched as a graph gives the bits of an ordinary one."""

import random
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_equal

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.fixture(autouse=True)
def _without_earlier_graphs(gpu):
    ft.cuda.empty_cache()


def network():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)),
    ).cuda()


def batch(size=4, length=10):
    return ft.randn(size, 2, length).cuda(), ft.randint(3, (size,)).cuda()


def training(kind=ft.optim.SGD, **options):
    model = network()
    optimizer = kind(model.parameters(), lr=0.1, **options)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def everything(model, optimizer):
    states = optimizer.state_dict()["state"].values()
    grads = [p.grad for p in model.parameters()]
    return [*model.state_dict().values(), *grads, *(v for s in states for v in s.values())]


def check(scenario):
    """Runs `scenario(wrap)` with and without graphs. Returns the replays of each graph."""
    graphs, outcomes = [], []

    def as_graph(step):
        graphs.append(ft.cuda.graph(step))
        return graphs[-1]

    for wrap in (lambda step: step, as_graph):
        ft.manual_seed(1)
        random.seed(1)
        values = [*scenario(wrap), ft.rand(3)]
        outcomes.append([v if v is None else v.detach().cpu().numpy().tobytes() for v in values])
    assert outcomes[0] == outcomes[1]
    return [graph.replays for graph in graphs]


class SignDescent(ft.optim.Optimizer):
    """A user's optimiser, which counts in Python."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @ft.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad.sign() * (group["lr"] / self.steps))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ft.optim.SGD, {"momentum": 0.9}),
        (ft.optim.AdamW, {}),
        (ft.optim.Adagrad, {"lr_decay": 0.1}),
        (SignDescent, {}),
    ],
)
def test_training_with_dropout_and_a_changing_rate(kind, options):
    def scenario(wrap):
        model, optimizer, step = training(kind, **options)
        step, schedule, losses = wrap(step), ft.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
        for _ in range(7):
            losses.append(step(*batch()))
            schedule.step()
        assert model[1].num_batches_tracked.item() == 7
        return losses + everything(model, optimizer)

    # The first step may set up the optimiser's state, and so have other kernels.
    assert check(scenario) in ([5], [6])


def test_a_schedule_clipping_and_work_after_the_optimiser():
    def scenario(wrap):
        model, optimizer, _ = training(ft.optim.Adam)
        schedule = ft.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        average = ft.zeros_like(model[0].weight)

        @wrap
        def step(x, y):
            normalized = model[1](model[0](x))  # deferred, and fused with the next op
            F.cross_entropy(model[3:](normalized.relu()), y).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            average.lerp_(F.dropout(model[0].weight.detach()), 0.5)
            return {"norm": norm, "more": (normalized, None, 3)}

        results = [step(*batch()) for _ in range(6)]
        assert results[-1]["more"][1:] == (None, 3)
        kept = [value for result in results for value in (result["norm"], result["more"][0])]
        return [*kept, average, *everything(model, optimizer)]

    assert check(scenario) == [4]  # The first step also sets up the state of Adam.


def test_autocast_inside_the_step_and_around_it():
    def scenario(wrap):
        model, optimizer, step = training()
        inside, around = wrap(ft.autocast("cuda", ft.bfloat16)(step)), wrap(step)
        losses = [inside(*batch()) for _ in range(4)]
        for enabled in [False, True] * 4:
            with ft.autocast("cuda", ft.bfloat16, enabled):
                losses.append(around(*batch()))
        return losses + everything(model, optimizer)

    inside, around = check(scenario)
    assert inside == 3
    assert around >= 6


def test_shapes_take_turns():
    def scenario(wrap):
        model, optimizer, step = training()
        step = wrap(step)
        losses = [step(*batch(*shape)) for shape in [(4, 10), (3, 14)] * 5 + [(2, 6), (4, 10)]]
        return losses + everything(model, optimizer)

    assert check(scenario)[0] >= 9  # Each of the three shapes may have kernels of its own.


@pytest.mark.parametrize("every", [1, 2])
def test_gradients_that_add_up_outside_the_step(every):
    def scenario(wrap):
        model, optimizer, _ = training()
        step = wrap(lambda x, y: F.cross_entropy(model(x), y).backward())
        for number in range(1, 14):
            step(*batch())
            if number % every == 0:
                optimizer.step()
                optimizer.zero_grad()
        return everything(model, optimizer)

    assert check(scenario)[0] >= 11


CHANGES = {
    "mode": lambda model, optimizer: model.eval(),
    "attribute": lambda model, optimizer: setattr(model[3], "p", 0.6),
    "frozen": lambda model, optimizer: model[0].requires_grad_(False),
    "data": lambda model, optimizer: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "state": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "in_place": lambda model, optimizer: model[0].weight.data.mul_(2),
    "module_hook": lambda model, _: model[0].register_forward_hook(lambda m, x, y: y * 2),
    "tensor_hook": lambda model, optimizer: model[0].weight.register_hook(lambda grad: grad * 2),
    "seed": lambda model, optimizer: ft.manual_seed(5),
    "flattened": lambda model, optimizer: model.get_parameters(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(change):
    def scenario(wrap):
        model, optimizer, step = training(momentum=0.9)
        step, weight = wrap(step), model[0].weight.data  # which keeps the old memory alive
        losses = [step(*batch()) for _ in range(4)]
        CHANGES[change](model, optimizer)
        losses += [step(*batch()) for _ in range(5)]
        return [weight, *losses, *everything(model, optimizer)]

    assert check(scenario)[0] >= 7


def test_a_method_of_a_trainer_that_counts_outside_it():
    class Trainer:
        def __init__(self, wrap):
            self.scale, self.steps, self.run = 2.0, 0, wrap(self.step)

        def step(self, x):
            return x * self.scale

    def scenario(wrap):
        trainer = Trainer(wrap)
        for trainer.steps in range(10):
            trainer.scale = 2.0 + trainer.steps // 5
            yield trainer.run(ft.randn(3).cuda())

    assert check(scenario) == [9]


def test_generators_constants_and_writes_to_arguments():
    def scenario(wrap):
        generator = ft.Generator().manual_seed(7)

        @wrap
        def step(x, *, shift):
            x += ft.randn(3, generator=generator, device="cuda") + shift
            return x * ft.tensor([1.0, 2.0, 3.0], device="cuda") + ft.rand_like(x)

        x = ft.zeros(3, device="cuda")
        return [*(step(x, shift=number // 5) for number in range(7)), x, generator.get_state()]

    assert check(scenario) == [6]


def test_ops_that_upload_tables_of_their_own():
    def scenario(wrap):
        @wrap
        def step(x):
            padded = F.pad(x.requires_grad_(), (2, 1), mode="reflect")
            y = F.adaptive_avg_pool1d(F.interpolate(padded, size=17, mode="linear"), 3)
            return ft.autograd.grad(y[:, [1, 0]].square().sum(), x)[0]

        return [step(batch()[0]) for _ in range(5)]

    assert check(scenario) == [4]


def test_values_outside_the_step_are_not_overwritten():
    def scenario(wrap):
        model, _, step = training()
        step, norm = wrap(step), model[1]
        for _ in range(6):
            x = ft.randn(2, 4, 8).cuda()
            # Not computed yet, from statistics that the step is about to change.
            deferred = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)
            step(*batch())
            yield from (deferred, ft.full((64,), 7.0, device="cuda"))

    assert check(scenario) == [5]


def test_a_replay_counts_as_a_write():
    state, weight = ft.ones(3, device="cuda"), ft.ones(3, device="cuda", requires_grad=True)
    step = ft.cuda.graph(lambda: state.mul_(2))
    for _ in range(3):
        step()
    product = (weight * state).sum()
    assert_equal(step(), [16, 16, 16])
    with pytest.raises(RuntimeError, match=r"in.place"):
        product.backward()


def test_memory_is_reused_within_a_step_and_given_back():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x[0]

    x = ft.zeros(1 << 19, device="cuda")
    before, step = ft.cuda.memory_allocated(), ft.cuda.graph(chain)
    ft.cuda.reset_peak_memory_stats()
    assert [step(x).item() for _ in range(5)] == [20] * 5
    assert ft.cuda.max_memory_allocated() - before == 2 * x.nbytes
    assert ft.cuda.memory_allocated() == before


def test_another_thread_works_on_the_tensors_of_an_open_step():
    counter, seen = ft.zeros(1, device="cuda"), []

    def meanwhile():
        seen.append(counter.mul_(2).item())

    def step(x):
        counter.add_(x).add_(x)
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        return counter + 1

    step = ft.cuda.graph(step)
    assert [step(ft.ones(1, device="cuda")).item() for _ in range(4)] == [5, 13, 29, 61]
    assert seen == [4, 12, 28, 60]


def test_threads_with_a_graph_each():
    results = {}

    def count(start):
        step, x = ft.cuda.graph(lambda x: x + 2 - 1), ft.full((100,), start, device="cuda")
        for _ in range(50):
            x = step(x)
        results[start] = x.sum().item()

    threads = [threading.Thread(target=count, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {start: 100 * (start + 50) for start in range(4)}


def test_one_graph_within_another():
    inner = ft.cuda.graph(lambda x: x + 1)
    outer = ft.cuda.graph(lambda x: inner(x) * 2)
    results = [outer(ft.full((1,), n, device="cuda")).item() for n in range(7)]
    assert results == [2 * n + 2 for n in range(7)]
    assert (outer.replays, inner.replays) == (6, 0)


def test_a_bad_index_in_a_replay_is_reported():
    step = ft.cuda.graph(ft.zeros(4, device="cuda").gather)
    for _ in range(4):
        step(0, ft.tensor([1], device="cuda")).item()
    with pytest.raises(IndexError, match="index 7"):
        step(0, ft.tensor([7], device="cuda")).item()


def unsteady_steps(device):
    """Steps that depend on the host, or make it wait."""
    on_cpu, numbers, state = ft.ones(3), np.zeros(3, np.float32), [ft.ones(3, device=device)]
    optimizer = ft.optim.SGD([ft.ones(1, device=device, requires_grad=True)])

    def rebind(x):
        state[0] = state[0] + x
        return state[0]

    def upload(x):
        numbers[0] += 1
        return x + ft.tensor(numbers, device="cuda")

    return {
        "item": lambda x: x / x.sum().item(),
        "mask": lambda x: x[x > 0],
        "wait": lambda x: ft.cuda.synchronize() or x,
        "export": lambda x: ft.from_dlpack(x),
        "upload": lambda x: x + on_cpu.add_(1).cuda(),
        "changing_upload": upload,
        "host_noise": lambda x: x * ft.rand(1).item(),
        "python_noise": lambda x: x * random.random(),
        "branch": lambda x: x.exp() if random.random() < 0.5 else x + 1,
        "seed": lambda x: ft.manual_seed(0) and x + ft.rand_like(x),
        "rebinding": rebind,
        "closure": lambda x: optimizer.step(lambda: x),
    }


@pytest.mark.parametrize("name", unsteady_steps("cpu"))
def test_a_step_that_involves_the_host(name):
    def scenario(wrap):
        middle = unsteady_steps("cuda")[name]
        step = wrap(lambda x: middle(x * 2 + 1) * 3 + 1)
        return [step(ft.randn(3).cuda()) for _ in range(6)]

    assert check(scenario)[0] >= 4


def test_a_step_that_raises_has_done_its_work_so_far():
    counter = ft.zeros(1, device="cuda")

    @ft.cuda.graph
    def step():
        counter.add_(1).add_(1)
        raise KeyError("from the step")

    for _ in range(3):
        with pytest.raises(KeyError, match="from the step"):
            step()
    before = ft._native.cuda_graph_launches()
    assert [counter.add_(1).add_(1).item() for _ in range(2)] == [8, 10]
    assert ft._native.cuda_graph_launches() == before


def test_results_are_detached_copies_in_the_same_containers():
    pair, state = namedtuple("pair", "first second"), ft.zeros(2, device="cuda")
    weight = ft.ones(2, device="cuda", requires_grad=True)
    step = ft.cuda.graph(lambda: OrderedDict(both=pair(state.add_(1), weight * 2)))
    results = [step() for _ in range(3)]
    assert [result["both"].first.tolist() for result in results] == [[1, 1], [2, 2], [3, 3]]
    assert type(results[0]) is OrderedDict
    assert not results[0]["both"].second.requires_grad


def test_a_compiled_model_has_graphs_for_both_passes():
    def scenario(compiled):
        ft.manual_seed(1)
        model, optimizer, _ = training(ft.optim.AdamW)
        forward, counts = ft.compile(model) if compiled else model, []
        for _ in range(4):
            optimizer.zero_grad()
            before, (x, y) = ft._native.cuda_graph_launches(), batch()
            F.cross_entropy(forward(x), y).backward()
            counts.append(ft._native.cuda_graph_launches() - before)
            optimizer.step()
        return counts[-1], [value.tolist() for value in everything(model, optimizer)]

    (none, expected), (graphs, actual) = scenario(False), scenario(True)
    assert (none, graphs) == (0, 2)
    assert actual == expected


def test_bad_arguments():
    step = ft.cuda.graph(lambda x: x)
    with pytest.raises(ValueError, match="tensor on cpu"):
        step(ft.ones(1))
    with pytest.raises(ValueError, match="requires a gradient"):
        step(ft.ones(1, device="cuda", requires_grad=True))
    with pytest.raises(TypeError, match="got a ndarray"):
        step(np.ones(1))
    with pytest.raises(TypeError, match="expected a function"):
        ft.cuda.graph(3)
