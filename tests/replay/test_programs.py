"""Functions of many kinds give with `jit` what they give without, and replay where that is safe."""

import collections
import dataclasses
import itertools
import os
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.replay.loops import compare, reasons, runs
from tests.support import DEVICE

CALLS, CHANGE = 14, 8
REPLAYED, PLAIN = {}, {}
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(slots=True)
class Out:
    y: torch.Tensor

    def __eq__(self, other):
        return self.y.tolist() == other.y.tolist()


def replayed(program):
    """A program gives a function of a vector, and perhaps what to do before call `i`."""
    REPLAYED[program.__name__] = program
    return program


def plain(reason):
    return lambda program: PLAIN.setdefault(program.__name__, (program, reason))


def weights():
    return torch.tensor([0.5, -1.0, 2.0]).to(DEVICE).requires_grad_()


def loop_of(program):
    def loop(wrap):
        random.seed(0), np.random.seed(0)
        made = program()
        fn, before, state = (*made, None)[:3] if type(made) is tuple else (made, None, None)
        step, seen = wrap(fn), []
        for i in range(CALLS):
            args = (before and before(i)) or ((torch.arange(3.0) + i).to(DEVICE),)
            seen.append(step(*args))
        return seen, state and state()

    return loop


def at_change(change):
    def before(i):
        if i == CHANGE:
            change()

    return before


@replayed
def state_that_is_rebound():
    box = types.SimpleNamespace(state=(torch.zeros(3).to(DEVICE),) * 2)
    total = torch.zeros(()).to(DEVICE)

    def fn(x):
        nonlocal total
        box.state = (box.state[1] + x, box.state[0] * 2)
        total = total + x.sum()

    return fn, None, lambda: (box.state, total)


@replayed
def logs_and_sums_of_results():
    tensors, floats, recent = [], {"loss": []}, collections.deque([weights().detach()] * 2, 2)
    total, rows = 0.0, 0

    def fn(x):
        nonlocal total, rows
        tensors.append(x * 2)
        recent.append(x + 1)
        floats["loss"].append(value := x.sum().item())
        total += value * len(x)
        rows += len(x)
        return value / 2

    return fn, None, lambda: (tensors, floats, list(recent), total, rows)


@replayed
def a_counter_of_a_module():
    class Counting(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * 2

    return (model := Counting()), None, lambda: model.steps


@replayed
def results_of_many_kinds():
    def fn(x):
        y = x + 1
        return {
            "pair": Pair(y[1:], None),
            "same": [y, y, x],
            "n": 3,
            "host": y.cpu() * 2,
            "out": Out(y),
        }

    return fn


@replayed
def batches_on_the_cpu():
    data = torch.arange(60.0).view(20, 3)

    def fn(x, rows):
        return (x[:3] / 2).to(DEVICE) + data[rows].sum(0).to(DEVICE) + torch.tensor(2.0).to(DEVICE)

    return fn, lambda i: (torch.arange(4.0) * i, torch.tensor([i, 2]))


@replayed
def windows_that_move():
    data = torch.arange(40.0).to(DEVICE)

    def fn(x, y):
        y[1:].add_(1)
        return x[1:] * y[:2] + data[:2]

    return fn, lambda i: (data[i : i + 3], data[20 + i + 3 * (i >= CHANGE) :][:3]), lambda: data


@replayed
def arguments_that_are_pending():
    def before(i):
        x = torch.arange(3.0).to(DEVICE)
        return (x * i,) if i % 2 else (x,)

    return lambda x: x.mul_(2) + 1, before


@replayed
def arguments_that_become_one():
    def before(i):
        x = torch.ones(3).to(DEVICE)
        return x, (x if i >= CHANGE else torch.ones(3).to(DEVICE))

    return lambda x, y: x.add_(1) * y, before


@replayed
def gradients_of_an_argument():
    def fn(x):
        x.requires_grad_().square().sum().backward()
        return x.grad, x

    return fn


@replayed
def a_hook_that_each_call_registers():
    w = weights()

    def fn(x):
        (y := w * x).register_hook(lambda gradient: gradient * 2)
        y.sum().backward()

    return fn, None, lambda: w.grad


@replayed
def an_optimizer_by_hand():
    w = weights()

    def fn(x):
        (w * x).sin().sum().backward()
        w.data = w.data - 0.1 * w.grad
        w.grad.zero_()

    return fn, None, lambda: w


@replayed
def generators_and_recomputation():
    w, generator = weights(), torch.Generator(DEVICE).manual_seed(1)

    def fn(x):
        noisy = x + torch.rand(3, generator=generator, device=DEVICE) + torch.rand(3).to(DEVICE)
        checkpoint(lambda y: F.dropout(y * w).square(), noisy, use_reentrant=False).sum().backward()
        return noisy if torch.rand(()) < 2 else None

    return fn, at_change(lambda: generator.manual_seed(2)), lambda: w.grad


@replayed
def a_branch_before_any_update():
    w, box = weights().detach(), types.SimpleNamespace(last=None)

    def fn(x):
        box.last = torch.rand_like(x)
        return w.add_(x) * 1 if x.sum() < 3 * CHANGE + 1 else w.mul_(box.last) * 1

    return fn


@replayed
def autocast_around_the_call():
    w = torch.eye(3).to(DEVICE) / 3
    return lambda x: x[None] @ w, lambda i: torch.set_autocast_enabled(
        DEVICE, CHANGE <= i < CALLS - 1
    )


@replayed
def a_ctc_loss_without_cudnn():
    labels = torch.tensor([[1]]).to(DEVICE)

    def fn(x):
        scores = torch.stack([x, x.sin()], 1)[:, None].log_softmax(2)
        with torch.backends.cudnn.flags(enabled=False):
            return F.ctc_loss(scores, labels, (3,), (1,))

    return fn


@replayed
def a_flag_of_cudnn_that_it_reads():
    def before(i):
        torch.backends.cudnn.benchmark = CHANGE <= i < CALLS - 1

    return lambda x: x * (2 if torch.backends.cudnn.benchmark else 3), before


@plain("modes changed")
def a_flag_of_cudnn_that_it_leaves_set():
    cudnn, seen = torch.backends.cudnn, []

    def fn(x):
        cudnn.deterministic = True
        return x + 1

    def reset(*_):
        seen.append(cudnn.deterministic)
        cudnn.deterministic = False

    return fn, reset, lambda: reset() or seen


@replayed
def state_behind_computed_names():
    options = types.SimpleNamespace(scale1=1, inner=types.SimpleNamespace(shift=1))

    def fn(x):
        return x * getattr(options, f"scale{len(x) - 2}") + sum(vars(options.inner).values())

    return fn, at_change(lambda: vars(options.inner).update(shift=2))


@replayed
def state_behind_a_property_a_default_and_a_partial():
    import functools

    class Slotted:
        __slots__ = ("hidden",)
        shown = property(lambda self: self.hidden[0])

    holder = Slotted()
    holder.hidden = [1]

    def scaled(x, by, also=[2]):  # noqa: B006
        return x * by.shown * also[0]

    def before(i):
        holder.hidden[0] = 1 + (i > 5)
        scaled.__defaults__[0][0] = 2 + (i > 9)

    return functools.partial(scaled, by=holder), before


@replayed
def state_in_arrays_and_the_environment():
    table, scale = np.ones(3, np.float32), torch.ones(())

    def before(i):
        table[1] = 1 + (i > 4)
        scale.fill_(1 + (i > 7))
        os.environ["_TEST_SCALE"] = str(1 + (i > 10))

    def fn(x):
        return x * torch.from_numpy(table).to(DEVICE) * scale * int(os.environ["_TEST_SCALE"])

    return fn, before, lambda: os.environ.pop("_TEST_SCALE")


def learner(norm=nn.Identity):
    model = nn.Sequential(nn.Linear(1, 2), norm(2)).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), 0.1)


@replayed
def a_loss_scaler_that_skips_a_step():
    (model, optimizer), scaler = learner(nn.BatchNorm1d), torch.amp.GradScaler(DEVICE, 4.0)

    def fn(x):
        optimizer.zero_grad()
        scaler.scale((model(x[:, None]) / (x[0] - CHANGE)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return fn, None, lambda: (dict(model.state_dict()), optimizer.state_dict(), scaler.get_scale())


@replayed
def an_average_of_weights_that_warms_up():
    model, optimizer = learner()
    ema = types.SimpleNamespace(
        steps=0, values={k: v.clone() for k, v in model.state_dict().items()}
    )

    def fn(x):
        model(x[:, None]).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        ema.steps += 1
        decay = min(0.5, ema.steps / (10 + ema.steps))
        for name, value in model.state_dict().items():
            ema.values[name].mul_(decay).add_(value, alpha=1 - decay)
        return {"step": ema.steps, "decay": float(decay)}

    return fn, None, lambda: vars(ema)


@replayed
def a_running_mean_on_the_device():
    mean, count = torch.zeros(3).to(DEVICE), [0]

    def fn(x):
        count[0] += 1
        mean.add_((x - mean) / count[0])

    return fn, None, lambda: (mean, count)


@replayed
def an_optimizer_of_ones_own():
    class Damped(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["steps"] += 1
                for p in group["params"]:
                    self.state[p]["count"] = self.state[p].get("count", 0) + 1
                    p.add_(p.grad, alpha=-0.1 / (1 - 0.5 ** self.state[p]["count"]))

    optimizer = Damped([w := weights()], {"steps": 0})

    def fn(x):
        (w * x).sum().backward()
        optimizer.step()

    return fn, None, lambda: (w, optimizer.state_dict())


@replayed
def batches_as_arrays():
    return lambda x: torch.from_numpy(x).to(DEVICE) + 1, lambda i: (np.full(3, i, np.float32),)


@replayed
def an_index_that_is_not_used():
    return lambda x, index: x + 1, lambda i: (torch.ones(3).to(DEVICE) * i, i)


@replayed
def a_branch_after_a_small_update():
    w = weights().detach()
    return lambda x: w * 1 if w.add_(x).sum() < 100 else w.zero_() + 1


@plain("after an optimizer's step")
def a_branch_after_an_optimizers_step():
    optimizer = torch.optim.SGD([w := weights()], lr=0.1)

    def fn(x):
        (w * x).sum().backward()
        optimizer.step()
        return x + 1 if w.sum() < -20 else x

    return fn, None, lambda: w


@replayed
def a_counter_that_is_read():
    count = 0

    def fn(x):
        nonlocal count
        count += 1
        return x * 2 if count % 6 == 0 else x

    return fn


@plain("`args[1]` changed")
def an_int_that_indexes():
    table = [1] * CHANGE + [2] * CALLS
    return lambda x, i: x * table[i], lambda i: (torch.ones(3).to(DEVICE), i)


@plain("Random.random")
def pythons_generator():
    return lambda x: x * 2 if random.random() < 0.2 else x + 1


@plain("__import__")
def module_imported_by_a_call():
    return lambda x: x * __import__("math").pi


@plain("numpy.random")
def numpys_generator():
    return lambda x: x * 2 if np.random.rand() < 0.2 else x + 1


@plain("time.monotonic")
def the_clock():
    return lambda x: x * (time.monotonic() > 0)


@plain("`counter`")
def an_iterator():
    counter = itertools.count()
    return lambda x: x * (next(counter) >= CHANGE)


@plain("iterator `batches`")
def a_generator():
    batches = (i // CHANGE for i in range(CALLS))
    return lambda x: x * next(batches)


@plain("it ")
def seeding():
    def fn(x):
        torch.manual_seed(3)
        return x + torch.rand_like(x)

    return fn


@plain("backward pass could still run")
def a_forward_pass_alone():
    w = weights()
    return lambda x: (x * w).sum()


@plain("made before the call")
def a_backward_pass_alone():
    w = weights()
    return lambda y: y.sum().backward(), lambda i: (w * float(i),), lambda: w.grad


@replayed
def a_rate_that_a_scheduler_has_just_set():
    optimizer = torch.optim.SGD([weights()], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, CHANGE)

    def fn(x):
        optimizer.step(), schedule.step()
        return x * optimizer.param_groups[0]["lr"]

    return fn


@replayed
def an_optimizer_with_a_closure():
    optimizer = torch.optim.SGD([w := weights()], lr=0.1)
    return lambda x: optimizer.step(lambda: (w * x).sum().backward()), None, lambda: w


@pytest.mark.parametrize("name", REPLAYED)
def test_it_is_replayed(name):
    compare(loop_of(REPLAYED[name]), most_runs=CALLS - 4)


@pytest.mark.parametrize("name", PLAIN)
def test_it_runs_and_says_why(name):
    program, reason = PLAIN[name]
    compare(loop_of(program), most_runs=None)
    assert runs() == CALLS and reason in reasons(), reasons()
