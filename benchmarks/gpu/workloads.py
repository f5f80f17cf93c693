"""The steps to compare, and how each side compiles one for GPUs that are absent."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import lazytpu
import lazytpu.integrations.transformers  # as the docs ask: attention then needs no dense mask
from benchmarks.gpu import by_hand, models
from lazytpu.parallel import fully_shard, shard_batch, spec_of
from lazytpu.runtime import cross_compiler

HALF, LONG = torch.bfloat16, torch.int64
_BY_OUTPUT, _BY_INPUT = r"([qkv]|gate|up)_proj|lm_head", r"(o|down)_proj"


@dataclass(frozen=True)
class Workload:
    model: Callable[[], torch.nn.Module]
    in_jax: Callable
    batch: list[tuple[tuple[int, ...], torch.dtype]]
    autocast: bool = False
    """With float32 weights. Otherwise they are bfloat16, and so is AdamW's state."""
    axis: str = ""
    """Over four GPUs: `model` for tensor parallelism, or `data` for FSDP."""

    @property
    def trains(self):
        return self.model is not models.Decoder

    def build(self):
        """On the CPU, in memory that is never touched."""
        with torch.device("meta"):
            model = self.model().to(torch.float32 if self.autocast else HALF)
        return model.to_empty(device="cpu").train(self.trains)

    def spec(self, name, shape):
        if self.axis == "data":  # as `fully_shard` chooses
            return [self.axis if dim == np.argmax(shape) else None for dim in range(len(shape))]
        by_output, by_input = (re.search(pattern, name) for pattern in (_BY_OUTPUT, _BY_INPUT))
        split = [self.axis if found else None for found in (by_output, by_input)]
        return split if self.axis and any(split) else [None] * len(shape)

    def topology(self, gpu):
        return f"{gpu}:4" if self.axis else gpu


_IMAGES = [((128, 3, 224, 224), HALF), ((128,), LONG)]
_PADDED = [((32, 512), LONG), ((32, 512), torch.bool), ((32,), LONG)]
WORKLOADS = {
    "llama": Workload(models.Llama, by_hand.llama, [((4, 2048), LONG)]),
    "encoder": Workload(models.Encoder, by_hand.encoder, _PADDED),
    "resnet": Workload(models.ResNet, by_hand.resnet, _IMAGES),
    "resnet-autocast": Workload(models.ResNet, by_hand.resnet, _IMAGES, autocast=True),
    "unet": Workload(models.UNet, by_hand.unet, [((32, 4, 128, 128), HALF)] * 2),
    "experts": Workload(models.Experts, by_hand.experts, [((8192, models.EXPERT_WIDTH), HALF)]),
    "decoding": Workload(models.Decoder, by_hand.decode, [((16, 1), LONG)]),
    "tensor-parallel": Workload(models.Llama, by_hand.llama, [((4, 2048), LONG)], axis="model"),
    "fsdp": Workload(models.Llama, by_hand.llama, [((16, 2048), LONG)], axis="data"),
}


def in_lazytpu(workload, gpu):
    """The optimized HLO of a steady step, and the bytes of its temporaries."""
    with lazytpu.preflight(workload.topology(gpu)) as report:
        model = workload.build().to("lazytpu")
        batch = [torch.empty(shape, dtype=dtype) for shape, dtype in workload.batch]
        mesh = workload.axis and lazytpu.Mesh({workload.axis: -1})
        if workload.axis == "data":
            model, batch = fully_shard(model, mesh), shard_batch(batch, mesh)
        elif workload.axis:
            for name, weight in model.named_parameters():
                lazytpu.shard(weight, mesh, workload.spec(name, weight.shape))
        batch = [x.to("lazytpu") for x in batch]
        lazytpu.mark_step()
        result = _train(workload, model, batch, mesh) if workload.trains else _decode(model, *batch)
        lazytpu.mark_step()
        del result
    return report.steps[-1].hlo(), dict(report.steps[-1].memory)["temporaries"]


def _train(workload, model, batch, mesh):
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():  # as it is after the first step, which need not be compiled
        moments = (_like(weight, mesh) for _ in range(2))
        optimizer.state[weight] = dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True))
        optimizer.state[weight]["step"] = torch.tensor(1.0)
    lazytpu.mark_step()
    with torch.autocast("lazytpu", HALF, enabled=workload.autocast):
        loss = model(*batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _like(weight, mesh):
    x = torch.empty_like(weight, device="cpu").to("lazytpu")
    return lazytpu.shard(x, mesh, spec_of(weight)) if mesh and spec_of(weight) else x


@torch.no_grad()
def _decode(model, ids):
    ids = model(ids)  # this one makes the cache
    lazytpu.mark_step()
    return model(ids)


def in_jax(workload, gpu):
    mesh = Mesh(cross_compiler.devices(workload.topology(gpu)), [workload.axis or "none"])

    def abstract(shape, dtype, spec=()):
        if len(shape) == 4:  # channels last
            shape = (shape[0], *shape[2:], shape[1])
        name = "int32" if dtype == LONG else str(dtype).removeprefix("torch.")
        place = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(name), sharding=place)

    model, rows = workload.build(), ["data"] * (workload.axis == "data")
    weights = {
        name: abstract(x.shape, x.dtype, workload.spec(name, x.shape))
        for name, x in model.named_parameters()
    }
    batch = [abstract(shape, dtype, rows) for shape, dtype in workload.batch]
    if workload.trains:
        buffers = {
            k: abstract(x.shape, x.dtype) for k, x in model.named_buffers() if "running" in k
        }
        state = weights, buffers, weights, weights, abstract((), torch.float32)
        forward, donated = workload.in_jax, 0
        if workload.axis:
            spec = PartitionSpec("data") if rows else PartitionSpec(None, None, "model")
            forward = functools.partial(forward, heads=NamedSharding(mesh, spec))
        step, arguments = by_hand.adamw_step(forward), (state, abstract((2,), torch.uint32), *batch)
    else:
        sizes = (
            batch[0].shape[0],
            models.WIDTH // models.HEADS,
            models.CACHE_LENGTH,
            models.KV_HEADS,
        )
        state = abstract((), LONG), [[abstract(sizes, HALF)] * 2] * models.LAYERS
        step, arguments, donated = workload.in_jax, (weights, state, *batch), 1
    places = jax.tree.map(lambda x: x.sharding, state), None
    # JAX would ask a GPU for cuDNN's version.
    with mock.patch.object(by_hand.cudnn, "check_cudnn_version", lambda: 91200):
        lowered = jax.jit(step, donate_argnums=donated, out_shardings=places).lower(*arguments)
    compiled = lowered.compile()
    return compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
