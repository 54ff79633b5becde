"""Every way of training gives what one process gets from the whole batch."""

import copy
import io

import numpy as np
from common import (
    LOSS,
    RANK,
    WORLD,
    assert_close,
    assert_trained_alike,
    data,
    grads,
    network,
    raises,
    run_checks,
    share,
    step,
    twins,
)

import faltung as ft
from faltung import distributed as dist
from faltung import nn
from faltung.distributed._buckets import buckets


def check_an_ordinary_loop():
    # One bucket, and one for nearly every tensor.
    for cap in (16, 1e-4):
        model, alone = twins(bucket_cap_mb=cap)
        optimizers = [ft.optim.Adam(m.parameters(), 1e-2) for m in (model, alone)]
        # The last batches are uneven, down to ranks that get no sample.
        for seed, size in enumerate([12] * 15 + [11, 7, 2, 1]):
            batch = data(size, seed)
            step(model, optimizers[0], *share(batch))
            step(alone, optimizers[1], *batch)
        assert_trained_alike(model, alone)


def check_the_explicit_protocol():
    def with_momentum(model, x, grad):
        model.zero_grad_parameters()
        model.backward(x, grad)
        model.update_grad_parameters(0.9)
        model.update_parameters(0.1)

    def in_two_halves(model, x, grad):
        model.zero_grad()
        model.update_grad_input(x, grad)
        model.acc_grad_parameters(x, grad, 0.5)
        model.update_parameters(0.1)

    def flat(model, x, grad):
        values, gradient = model.get_parameters()
        gradient.zero_()
        model.backward(x, grad)
        values.add_(gradient, alpha=-0.1)

    def without_grad(model, x, grad):
        model.backward_update(x, grad, 0.1)

    def without_input_grad(model, x, grad):
        model.acc_update_grad_parameters(x, grad, 0.1)

    for update in (with_momentum, in_two_halves, without_grad, without_input_grad, flat):
        model, alone = twins()
        for seed in range(3):
            batch = data(10, seed)
            for net, (x, y) in ((model, share(batch)), (alone, batch)):
                update(net, x, LOSS.backward(net.update_output(x), y))
        assert_trained_alike(model, alone)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(network() for _ in range(WORLD + 1))

    def forward(self, x, head):
        return self.heads[head](x)


def check_unused_parameters():
    model, alone = twins(Branches)
    x, y = data(4 * WORLD)
    LOSS(model(x[RANK::WORLD], RANK), y[RANK::WORLD]).backward()
    losses = [LOSS(alone(x[rank::WORLD], rank), y[rank::WORLD]) for rank in range(WORLD)]
    (sum(losses) / WORLD).backward()
    assert_close(grads(model), grads(alone))
    assert grads(model)[-1] is None


def check_a_rank_that_uses_no_parameter():
    model, alone = twins(Branches)
    x, y = data(4)
    model.module.heads[1] = nn.Flatten()
    LOSS(model(x.requires_grad_(), min(RANK, 1)), y).backward()
    (LOSS(alone(x, 0), y) / WORLD).backward()
    assert_close(grads(model.module.heads[0]), grads(alone.heads[0]))


def check_layers_that_are_thawed_later():
    model, alone = twins(lambda: network().requires_grad_(False))
    for thawed in (-1, 0):
        for net, inner, (x, y) in (model, model.module, share(data(9))), (alone, alone, data(9)):
            inner[thawed].requires_grad_()
            LOSS(net(x), y).backward()
        assert_close(grads(model), grads(alone))


def check_accumulation_with_and_without_messages():
    model, alone = twins()
    for x, y in data(10, 0), data(10, 1), data(10, 2):
        LOSS(alone(x), y).backward()

    def backward(seed):
        x, y = share(data(10, seed))
        LOSS(model(x), y).backward()

    backward(0)
    with model.no_sync():
        backward(1)
    assert len(set(dist.all_gather(grads(model)[0].sum().item()))) == WORLD
    backward(2)
    assert_close(grads(model), grads(alone))


def check_the_plain_mean():
    model, alone = twins(weigh_by_samples=False)
    x, y = share(data(7))
    LOSS(model(x), y).backward()
    LOSS(alone(x), y).backward()
    for grad in grads(alone):
        dist.all_reduce(grad, "avg")
    assert_close(grads(model), grads(alone))


def check_two_models_and_a_gradient_penalty():
    def train(maker, critic, x):
        fake = maker(x)
        real = x.clone().requires_grad_()
        (slope,) = ft.autograd.grad(critic(real).sum(), real, create_graph=True)
        (critic(fake.detach()).mean() + slope.square().mean()).backward()
        assert grads(maker) == [None, None]
        critic(fake).square().mean().backward()

    (maker, lone_maker), (critic, lone_critic) = twins(lambda: nn.Conv2d(2, 2, 1)), twins()
    train(maker, critic, share(data(8))[0])
    train(lone_maker, lone_critic, data(8)[0])
    assert_close(grads(maker) + grads(critic), grads(lone_maker) + grads(lone_critic))


def check_a_backward_pass_within_a_backward_pass():
    class Recomputed(ft.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with ft.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return ctx.x.grad, None

    class Thrifty(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Conv2d(2, 2, 1), network()

        def forward(self, x):
            # Only one rank has the inner pass.
            x = self.first(x)
            return Recomputed.apply(x, self.rest) if RANK == 1 else self.rest(x)

    model, alone = twins(Thrifty)
    for net, (x, y) in (model, share(data(8))), (alone, data(8)):
        LOSS(net(x), y).backward()
    assert_close(grads(model), grads(alone))


def check_buffers_follow_rank_0():
    def make():
        net = nn.Sequential(nn.BatchNorm2d(2), network())
        net.register_buffer("mask", ft.rand(3, 5).t() > 0.5, persistent=False)
        return net

    model, alone = twins(make)
    assert ft.equal(model.module.mask, alone.mask)
    for seed in range(2):
        x, y = data(9, seed)
        loss = LOSS(model(x[RANK::WORLD]), y[RANK::WORLD])
        loss.backward(retain_graph=True)
        loss.backward()
        alone(x[::WORLD])
    assert_close(model.buffers(), alone.buffers(), 0)

    apart, _ = twins(make, broadcast_buffers=False)
    apart(x[RANK::WORLD]).sum().backward()
    assert len(set(dist.all_gather(apart.module[0].running_mean[0].item()))) == WORLD


def check_copies_work_alone():
    model, alone = twins()
    ft.save(model, file := io.BytesIO())
    x, y = share(data(9))
    LOSS(alone(x), y).backward()
    for duplicate in copy.deepcopy(model), ft.load(io.BytesIO(file.getvalue())):
        LOSS(duplicate(x), y).backward()
        assert_close(grads(duplicate), grads(alone), 0)


def check_buckets_are_few():
    tensors = [ft.empty(size, dtype=ft.float32) for size in [1 << 18] * 40 + [1 << 23, 0, 5]]
    assert [len(b.slots) for b in buckets([*tensors, ft.empty(2)], 16 << 20)] == [
        16,
        16,
        8,
        1,
        2,
        1,
    ]


def check_models_that_differ_are_refused():
    with raises(
        ValueError, "rank 0 has weight of float64 (2, 3), rank 1 has weight of float64 (3,"
    ):
        dist.DataParallel(nn.Linear(3, 2 + RANK))


def check_ranks_that_drift_apart_are_noticed():
    model, _ = twins()
    model.module[-1].bias.data.add_(RANK)
    with raises(RuntimeWarning, "have come to differ"):
        model(data(2)[0]).sum().backward()


def check_collectives():
    assert dist.all_gather(RANK) == list(range(WORLD))
    assert dist.local_rank() == RANK
    everyone = np.arange(6).reshape(2, 3) - np.arange(WORLD).reshape(-1, 1, 1) * 2.0
    for op, reference in zip(
        dist.ReduceOp, (np.sum, np.mean, np.prod, np.min, np.max), strict=True
    ):
        dist.all_reduce(view := ft.tensor(everyone[RANK]).t(), op)
        assert_close([view.t()], [ft.tensor(reference(everyone, axis=0))])
    dist.all_reduce(count := ft.tensor(2**60 + RANK), "max")
    assert count.item() == 2**60 + WORLD - 1
    dist.broadcast(count := ft.tensor(RANK), src=1)
    assert count.item() == 1
    with raises(RuntimeError, "rank 1 reached all_reduce (sum) of float64 (2,)"):
        dist.all_reduce(ft.ones(1 + RANK))


def check_bfloat16_is_summed_in_float32():
    # Added one by one in bfloat16, the ones would vanish beside 256.
    dist.all_reduce(total := ft.tensor(1 if RANK else 256, dtype=ft.bfloat16))
    assert dist.all_gather(total)[0].dtype == total.dtype == ft.bfloat16
    assert total == 255 + WORLD
    model, alone = twins(lambda: nn.Linear(3, 1).bfloat16())
    x = ft.arange(6 * WORLD).reshape(-1, 3).bfloat16()
    model(x[RANK::WORLD]).mean().backward()
    alone(x).mean().backward()
    for got, expected in zip(grads(model), grads(alone), strict=True):
        assert got.dtype == ft.bfloat16
        assert got.allclose(expected, rtol=2**-7)
    assert model.module.weight.equal(alone.weight)


run_checks(globals())
