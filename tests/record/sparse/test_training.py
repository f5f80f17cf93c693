"""Graph networks and sparse embeddings train as on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, load_checkpoint, save_checkpoint
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
NODES = 12


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, adjacency, x):
        return adjacency @ self.second(torch.sparse.mm(adjacency, self.first(x)).relu())


def graph(edges, layout):
    places = torch.randperm(NODES**2)[:edges]
    weights = torch.zeros(NODES**2).index_put((places,), torch.rand(edges) + 0.1)
    return weights.view(NODES, NODES).to_sparse(layout=layout)


def graph_losses(device, edges, layout=torch.sparse_coo, wrap=lambda f: f, place=None):
    torch.manual_seed(0)
    model = place(GraphNetwork()) if place else GraphNetwork().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, labels = torch.randn(NODES, 4).to(device), torch.randint(4, (NODES,)).to(device)

    @wrap
    def step(adjacency):
        optimizer.zero_grad()
        adjacency = adjacency.to(device)
        loss = F.cross_entropy(model(adjacency, x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach(), adjacency * loss.detach()

    results = []
    for count in edges:
        results.append(
            step(graph(count, layout).to(device if layout == torch.sparse_coo else "cpu"))
        )
        lazytpu.mark_step()
    assert not lazytpu.metrics().fallbacks
    return results


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_graphs_with_other_numbers_of_edges_share_a_program(layout, tpu_lint):
    edges = range(30, 39)
    found = graph_losses(DEVICE, edges, layout)
    assert lazytpu.metrics().compiles <= 3 and not lazytpu.metrics().host_reads
    assert_same(found, graph_losses("cpu", edges, layout))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_step_replays_on_new_graphs(layout, no_padding):
    edges = [30] * 6 + [29]
    assert_same(
        graph_losses(DEVICE, edges, layout, lazytpu.jit), graph_losses("cpu", edges, layout)
    )
    assert lazytpu.metrics().replays >= 3


def test_a_function_that_changes_a_sparse_tensor_runs_each_time():
    def total(device, wrap):
        kept, one = torch.eye(3).to_sparse().to(device), torch.eye(3).flip(0).to_sparse().to(device)
        add = wrap(lambda: kept.add_(one))
        return [add().to_dense() for _ in range(6)]

    assert_same(total(DEVICE, lazytpu.jit), total("cpu", lambda f: f))


def test_a_graph_network_in_pieces_on_a_mesh(cut_everywhere):
    def shard(model):
        return fully_shard(model, lazytpu.Mesh({"data": 4}))

    assert_same(graph_losses(DEVICE, [30], place=shard), graph_losses("cpu", [30]))


def test_a_checkpoint_restores_a_sparse_buffer(tmp_path):
    saved, fresh = nn.Module(), nn.Module()
    for module in (saved, fresh):
        module.register_buffer("adjacency", graph(20, torch.sparse_coo))
    save_checkpoint({"model": saved.to(DEVICE)}, tmp_path / "graph")
    load_checkpoint({"model": fresh.to(DEVICE)}, tmp_path / "graph")
    assert fresh.adjacency.device.type == DEVICE
    assert_same(fresh.adjacency, saved.adjacency)


def test_gradients_are_sparse_as_on_the_cpu():
    def gradients(device):
        table = torch.arange(12.0).view(4, 3).to(device).requires_grad_()
        index = torch.tensor([[1, 2, 2], [0, 1, 0]]).to(device)
        parts = [
            F.embedding(index, table, padding_idx=0, sparse=True),
            F.embedding_bag(index, table, mode="mean", sparse=True),
            table.gather(0, index, sparse_grad=True),
        ]
        return [torch.autograd.grad(part.square().sum(), table)[0] for part in parts]

    assert_same(gradients(DEVICE), gradients("cpu"))


def embedding_weights(device, make, sparse=True, clips=False, steps=3, wrap=lambda f: f):
    torch.manual_seed(0)
    table = nn.Embedding(40, 3, sparse=sparse).to(device)
    optimizer = make(table.parameters(), 0.1)

    def step(rows):
        def closure():
            optimizer.zero_grad()
            (table(rows).sin().sum() + table(rows[:2]).square().sum()).backward()
            if clips:
                nn.utils.clip_grad_value_(table.parameters(), 0.7)
                nn.utils.clip_grad_norm_(table.parameters(), 0.5)

        optimizer.step(closure)

    step = wrap(step)
    for _ in range(steps):
        step(torch.randint(40, (16,)).to(device))
        lazytpu.mark_step()
    assert not lazytpu.metrics().fallbacks
    return table.weight


@pytest.mark.parametrize(
    "make",
    [torch.optim.SparseAdam, torch.optim.Adagrad, lambda *x: torch.optim.SGD(*x, momentum=0.9)],
    ids=["SparseAdam", "Adagrad", "SGD"],
)
def test_optimizers_take_sparse_gradients(make, tpu_lint):
    assert_same(embedding_weights(DEVICE, make), embedding_weights("cpu", make))


def test_sparse_adam_stops_compiling_as_the_number_of_rows_changes():
    def weights(device):
        torch.manual_seed(0)
        table = nn.Embedding(99, 3, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
        for distinct in range(30, 21, -1):
            if distinct == 25:
                lazytpu.reset_metrics()
            optimizer.zero_grad()
            table((torch.arange(40) % distinct).to(device)).sin().sum().backward()
            optimizer.step()
            lazytpu.mark_step()
        assert not lazytpu.metrics().compiles
        return table.weight

    assert_same(weights(DEVICE), weights("cpu"))


def test_a_bad_index_does_not_count_as_a_step():
    table = nn.Embedding(4, 3, sparse=True).to(DEVICE)
    optimizer, before = torch.optim.SparseAdam(table.parameters()), table.weight.cpu()
    table(torch.tensor([1, 9]).to(DEVICE)).sum().backward()
    with pytest.raises(IndexError):
        optimizer.step()
    assert not optimizer.state
    assert_same(table.weight, before)


def test_adam_gets_them_dense():
    found = embedding_weights(DEVICE, torch.optim.AdamW, clips=True)
    assert_same(found, embedding_weights("cpu", torch.optim.AdamW, sparse=False, clips=True))
    found = embedding_weights(DEVICE, torch.optim.AdamW, steps=6, wrap=lazytpu.jit)
    assert_same(found, embedding_weights("cpu", torch.optim.AdamW, sparse=False, steps=6))
    assert lazytpu.metrics().replays
