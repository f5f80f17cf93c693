"""No combination of features changes what a seeded training run gives, dropout included."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from lazytpu import parallel
from tests.support import DEVICE, assert_same

#: These change the results, so the plain run has them too.
OF_THE_JOB = ("autocast", "lengths", "accumulation")
FIXTURES = ("cut_everywhere", "squeezed")
OPTIONAL = (*OF_THE_JOB, *FIXTURES, "jit", "checkpoint", "scan", "resume")
EXCLUSIVE = (("compile", "compile_blocks"), ("data_parallel", "fully_shard"))
WORDS, WIDTH = 200, 8


def pytest_generate_tests(metafunc):
    def drawn(seed):
        draws = random.Random(seed)
        chosen = [name for name in OPTIONAL if draws.random() < 0.4]
        return [*chosen, *filter(None, (draws.choice([*names, None]) for names in EXCLUSIVE))]

    cases = [drawn(seed) for seed in range(metafunc.config.getoption("combinations"))]
    metafunc.parametrize("features", cases, ids="-".join)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        rate = 0.1 * self.training
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=rate)
        x = x + seen.transpose(1, 2).flatten(2)
        return x + F.dropout(self.mlp(x), rate)


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scans, self.recomputes = "scan" in features, "checkpoint" in features
        self.embedding, self.norm = nn.Embedding(WORDS, WIDTH), nn.BatchNorm1d(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.scans:
            x = lazytpu.scan_layers(self.blocks, x, recompute=self.recomputes)
        for block in () if self.scans else self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return F.linear(self.norm(x.mT).mT, self.embedding.weight)


def build(features):
    model = Model(features).to(DEVICE)
    for name in {"data_parallel", "fully_shard"} & {*features}:
        getattr(parallel, name)(model, lazytpu.Mesh({"data": 2}))
    for block in model.blocks if "compile_blocks" in features else ():
        block.compile(backend="lazytpu")
    forward = torch.compile(model, backend="lazytpu") if "compile" in features else model
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)

    def step(tokens, labels):
        for _ in range(2 if "accumulation" in features else 1):
            with torch.autocast(DEVICE, enabled="autocast" in features):
                loss = F.cross_entropy(forward(tokens).flatten(0, 1), labels.flatten())
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    state = {"model": model, "optimizer": optimizer}
    return state, lazytpu.jit(step) if "jit" in features else step


def train(features, folder=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    (state, step), data, losses = build(features), torch.Generator().manual_seed(1), []
    for i, length in enumerate((5, 5, 5, 5, 7, 9, 6, 5) if "lengths" in features else [5] * 8):
        losses.append(step(*torch.randint(WORDS, (2, 4, length), generator=data).to(DEVICE)))
        lazytpu.mark_step()
        if i == 5 and "resume" in features:
            parallel.save_checkpoint(state, folder, wait=False).result()
            state, step = build(features)
            parallel.load_checkpoint(state, folder)
    results = *losses, *state["model"].state_dict().values(), torch.rand(2, device=DEVICE)
    return [x.cpu() for x in results]


train_plainly = functools.cache(train)


def test_training(features, request, tmp_path):
    expected = train_plainly(tuple(name for name in features if name in OF_THE_JOB))
    for name in {*FIXTURES} & {*features}:
        request.getfixturevalue(name)
    tolerance = 1e-2 if "autocast" in features else 5e-4
    assert_same(train(features, tmp_path / "state"), expected, rtol=tolerance, atol=tolerance)
    assert not lazytpu.metrics().fallbacks
    assert bool(lazytpu.metrics().replays) == ("jit" in features), lazytpu.explain()
