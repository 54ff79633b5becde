"""`cuda.graph`: a replayed step gives the bits of an ordinary one, or says why it cannot."""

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

    assert check(scenario) == [4]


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

    assert check(scenario) == [3]


def test_autocast_inside_the_step_and_around_it():
    def scenario(wrap):
        model, optimizer, step = training()
        inside, around = wrap(ft.autocast("cuda", ft.bfloat16)(step)), wrap(step)
        losses = [inside(*batch()) for _ in range(4)]
        for enabled in [False, True] * 4:
            with ft.autocast("cuda", ft.bfloat16, enabled):
                losses.append(around(*batch()))
        return losses + everything(model, optimizer)

    assert check(scenario) == [1, 2]


def test_shapes_take_turns():
    def scenario(wrap):
        model, optimizer, step = training()
        step = wrap(step)
        losses = [step(*batch(*shape)) for shape in [(4, 10), (3, 14)] * 5 + [(2, 6), (4, 10)]]
        return losses + everything(model, optimizer)

    assert check(scenario) == [5]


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

    assert check(scenario)[0] >= 6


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

    assert check(scenario)[0] >= 3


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

    assert check(scenario) == [4]


def test_generators_constants_and_writes_to_arguments():
    def scenario(wrap):
        generator = ft.Generator().manual_seed(7)

        @wrap
        def step(x, *, shift):
            x += ft.randn(3, generator=generator, device="cuda") + shift
            return x * ft.tensor([1.0, 2.0, 3.0], device="cuda") + ft.rand_like(x)

        x = ft.zeros(3, device="cuda")
        return [*(step(x, shift=number // 5) for number in range(7)), x, generator.get_state()]

    assert check(scenario) == [2]


def test_ops_that_upload_tables_of_their_own():
    def scenario(wrap):
        @wrap
        def step(x):
            padded = F.pad(x.requires_grad_(), (2, 1), mode="reflect")
            y = F.adaptive_avg_pool1d(F.interpolate(padded, size=17, mode="linear"), 3)
            return ft.autograd.grad(y[:, [1, 0]].square().sum(), x)[0]

        return [step(batch()[0]) for _ in range(5)]

    assert check(scenario) == [2]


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

    assert check(scenario) == [3]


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
    assert [step(x).item() for _ in range(5)] == [20] * 5
    assert ft.cuda.memory_allocated() - before == 3 * 4 * len(x)
    del step
    assert ft.cuda.memory_allocated() == before


def test_another_thread_works_on_while_a_step_is_recorded():
    counter = ft.zeros(1, device="cuda")

    def meanwhile():
        counter.add_(1).item()

    def step(x):
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        return x + 1

    step = ft.cuda.graph(step)
    assert [step(ft.full((1,), n, device="cuda")).item() for n in range(5)] == [1, 2, 3, 4, 5]
    assert counter.item() == 3


def test_one_graph_within_another():
    inner = ft.cuda.graph(lambda x: x + 1)
    outer = ft.cuda.graph(lambda x: inner(x) * 2)
    results = [outer(ft.full((1,), n, device="cuda")).item() for n in range(7)]
    assert results == [2 * n + 2 for n in range(7)]
    assert outer.replays == 4


def test_a_bad_index_in_a_replay_is_reported():
    step = ft.cuda.graph(ft.zeros(4, device="cuda").gather)
    for _ in range(4):
        step(0, ft.tensor([1], device="cuda")).item()
    with pytest.raises(IndexError, match="index 7"):
        step(0, ft.tensor([7], device="cuda")).item()


def unreplayable_steps(device):
    on_cpu, numbers, state = ft.ones(3), np.zeros(3, np.float32), [ft.ones(3, device=device)]
    optimizer = ft.optim.SGD([ft.ones(1, device=device, requires_grad=True)])

    def rebind(x):
        state[0] = state[0] + x

    def upload(x):
        numbers[0] += 1
        return x + ft.tensor(numbers, device="cuda")

    return {
        "item": (lambda x: x.sum().item(), "reads a value back"),
        "mask": (lambda x: x[x > 0], "reads a value back"),
        "wait": (lambda x: ft.cuda.synchronize(), "waits for the GPU"),
        "export": (lambda x: ft.from_dlpack(x), "another library"),
        "upload": (lambda x: x + on_cpu.cuda(), "uses a tensor on the CPU"),
        "changing_upload": (upload, "other work on the GPU"),
        "host_noise": (lambda x: x * ft.rand(1).item(), "random numbers on the CPU"),
        "python_noise": (lambda x: x * random.random(), "other work on the GPU"),
        "seed": (lambda x: ft.manual_seed(0) and x, "seeds a random generator"),
        "rebinding": (rebind, "replaces a tensor"),
        "closure": (lambda x: optimizer.step(lambda: x), r"step\(\) of an optimiser"),
    }


@pytest.mark.parametrize("name", unreplayable_steps("cpu"))
def test_what_cannot_be_replayed_is_an_error(name):
    step, reason = unreplayable_steps("cuda")[name]
    step, x = ft.cuda.graph(step), ft.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=f"cannot be replayed, since it .*{reason}"):
        list(map(step, [x] * 5))
    assert step.replays == 0
    assert (x + 1).tolist() == [2, 2, 2]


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


def test_a_number_that_looks_like_an_address_is_a_number():
    """It lies in the memory of the first recording, which the second cannot have."""
    unseen = np.array([0, None, 0], object)

    @ft.cuda.graph
    def step():
        block = ft.zeros(1 << 19, dtype=ft.int64, device="cuda")
        unseen[0] += 1
        if unseen[0] == 2:
            unseen[1], unseen[2] = block, block.data_ptr()
        return block[:1] + unseen[2]

    assert [step().item() for _ in range(5)][1:] == [unseen[2]] * 4
    assert step.replays == 2


def test_results_are_detached_copies_in_the_same_containers():
    pair, state = namedtuple("pair", "first second"), ft.zeros(2, device="cuda")
    weight = ft.ones(2, device="cuda", requires_grad=True)
    step = ft.cuda.graph(lambda: OrderedDict(both=pair(state.add_(1), weight * 2)))
    results = [step() for _ in range(5)]
    assert [result["both"].first.tolist() for result in results] == [[n, n] for n in range(1, 6)]
    assert type(results[-1]) is OrderedDict
    assert not results[-1]["both"].second.requires_grad


def test_an_optimiser_that_comes_first_sees_the_gradients_of_the_last_call():
    def scenario(wrap):
        weight = ft.ones(4, device="cuda", requires_grad=True)
        optimizer = ft.optim.SGD([weight], lr=0.1)

        @wrap
        def step(x):
            total = (x + 1 + 2 + 3).sum()  # whose temporaries have the gradient's size
            optimizer.step()
            optimizer.zero_grad()
            (weight * x).sum().backward()
            return total

        return [*(step(ft.randn(4).cuda()) for _ in range(7)), weight]

    assert check(scenario) == [4]


def test_graphs_outlast_empty_cache():
    def scenario(wrap):
        model, optimizer, step = training()
        step = wrap(step)
        for _ in range(6):
            yield step(*batch())
            ft.cuda.empty_cache()
        yield from everything(model, optimizer)

    assert check(scenario) == [3]


def test_the_same_kernels_on_other_temporaries_are_other_work():
    turns = iter(range(9))

    @ft.cuda.graph
    def step(x):
        return (x + 1, x + 2)[next(turns) % 2] * 2

    with pytest.raises(RuntimeError, match="other work on the GPU"):
        list(map(step, [ft.ones(3, device="cuda")] * 5))
