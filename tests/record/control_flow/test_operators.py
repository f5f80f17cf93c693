import pytest
import torch

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device


def without_reads(fn):
    def checked(*args):
        before = lazytpu.metrics().host_reads
        result = fn(*args)
        leaves = [x for x in args if x.requires_grad]
        grads = torch.autograd.grad(result[-1].sin().sum(), leaves) if leaves else ()
        assert lazytpu.metrics().host_reads == before
        return [x.detach() for x in (*result, *grads)]

    return checked


@pytest.mark.parametrize("compiled", [False, True])
def test_cond_reads_nothing(compiled):
    def branch(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w, x.sin()), lambda x: (x * 2, x @ w), (x,))

    fn = without_reads(torch.compile(branch, backend="lazytpu") if compiled else branch)
    for sign in (1.0, -1.0):
        compiles = lazytpu.metrics().compiles
        assert_matches_cpu(fn, (torch.rand(2) * sign).requires_grad_(), torch.randn(2, 2))
    assert lazytpu.metrics().compiles == compiles


def iterate(limit, x, w):
    def body(i, x):
        return i + 1, (x @ w).tanh() * 0.1 + x * 0.99

    return torch.while_loop(lambda i, x: i < limit, body, (torch.zeros_like(limit), x))


def test_while_loop_has_gradients_and_reads_nothing():
    def unrolled(limit, x, w):
        for _ in range(limit):
            x = (x @ w).tanh() * 0.1 + x * 0.99
        return limit, x + 0 * w.sum()

    leaves = torch.randn(3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    for turns in (3, 0, 32, 75):  # the last has more turns than states are kept
        compiles, args = lazytpu.metrics().compiles, (torch.tensor(turns), *leaves)
        actual = without_reads(iterate)(*to_device(args))
        assert_same(actual, without_reads(unrolled)(*args), rtol=1e-4, atol=1e-4)
    assert lazytpu.metrics().compiles == compiles


def collatz(n):
    def body(steps, n):
        return steps + 1, torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,))

    return torch.while_loop(lambda steps, n: n != 1, body, (torch.zeros_like(n), n))


def test_a_branch_inside_a_loop():
    assert_same(without_reads(collatz)(torch.tensor(27).to(DEVICE)), [*torch.tensor([111, 1])])


def test_each_turn_draws_anew():
    def body(i, rows):
        return i + 1, torch.cat([rows[1:], torch.rand_like(rows[:1])])

    start = torch.zeros((), device=DEVICE), torch.zeros(4, device=DEVICE)
    drawn = [torch.while_loop(lambda i, _: i < 4, body, start)[1] for _ in range(2)]
    assert len(set(torch.cat(drawn).tolist())) == 8


def test_a_bad_index_counts_only_in_the_branch_that_runs():
    table, index = to_device((torch.arange(3.0), torch.tensor([7])))

    def look_up(flag):
        pred = torch.tensor(flag).to(DEVICE)
        return torch.cond(pred, lambda t, i: t[i], lambda t, i: t[:1] + 5, (table, index)).tolist()

    assert look_up(False) == [5.0]
    with pytest.raises(IndexError, match="7"):
        look_up(True)


def test_a_bad_index_ends_a_loop():
    table, start = to_device((torch.ones(3), torch.tensor([0])))
    with pytest.raises(IndexError, match="3"):
        torch.while_loop(lambda i: table[i].sum() > 0, lambda i: (i + 1,), (start,))[0].item()


def test_branches_of_other_shapes_read_the_condition():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x[:1].clone(), lambda x: x[:2].clone(), (x,))

    assert_matches_cpu(branch, -torch.ones(3))
    assert lazytpu.metrics().host_reads == 2


def three_turns(body, x):
    start = torch.zeros((), device=x.device), x
    return torch.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, body(x)), start)[1]


def noise_in_a_loop(x):
    return three_turns(lambda x: x + torch.rand(3).to(x.device), x), torch.rand(1)


def noise_in_both_branches(x):
    def noisy(sign):
        return lambda x: x + sign * torch.rand(3).to(x.device)

    return torch.cond(x.sum() < 0, noisy(1), noisy(-1), (x,)), torch.rand(1)


def assignment_to_data(x):
    total = torch.zeros_like(x)

    def body(x):
        total.data = total + x
        return x * 2

    return three_turns(body, x), total


def error_in_the_other_branch(x):
    def bad(x):
        return x + torch.ones(3)[torch.tensor([5])].to(x.device)

    return torch.cond(x.sum() > 0, lambda x: x * 2, bad, (x,))


def python_given_to_the_operators(x):
    ops, seen = torch.ops.higher_order, []

    def step(x):
        seen.append(len(seen))
        return (x * 2 * len(seen),)

    return ops.while_loop(lambda x: x.sum() < 50, step, ops.cond(x[0] > 0, step, step, (x,)), ())


@pytest.mark.parametrize(
    "program",
    [
        *(noise_in_a_loop, noise_in_both_branches, assignment_to_data),
        *(error_in_the_other_branch, python_given_to_the_operators),
    ],
)
def test_an_effect_on_the_host_happens_as_often_as_in_eager(program):
    def run(device):
        torch.manual_seed(0)
        with torch.no_grad():
            return program(torch.ones(3).to(device))

    assert_same(run(DEVICE), run("cpu"))


def test_a_loop_has_a_second_derivative():
    def second(loop, x):
        (grad,) = torch.autograd.grad(loop(torch.sin, x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.sum() + x.sum(), x)

    x = torch.randn(3, requires_grad=True)
    assert_same(second(three_turns, to_device(x)), second(lambda f, x: f(f(f(x))), x))
