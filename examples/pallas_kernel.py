"""Writes a Pallas kernel with its gradient, and trains through it. Off a TPU it is interpreted."""

import jax
import torch
from jax.experimental import pallas as pl

import lazytpu

ROWS, WIDTH = 8, 128  # a TPU's registers have this shape


def gate_kernel(x_ref, gate_ref, out_ref):
    out_ref[...] = x_ref[...] * jax.nn.sigmoid(gate_ref[...])


def gate_backward_kernel(x_ref, gate_ref, grad_ref, x_grad_ref, gate_grad_ref):
    opening = jax.nn.sigmoid(gate_ref[...])
    x_grad_ref[...] = grad_ref[...] * opening
    gate_grad_ref[...] = grad_ref[...] * x_ref[...] * opening * (1 - opening)


def by_blocks(kernel, inputs, outputs):
    block = pl.BlockSpec((ROWS, WIDTH), lambda i: (i, 0))
    like = jax.ShapeDtypeStruct(inputs[0].shape, inputs[0].dtype)
    return pl.pallas_call(
        kernel,
        out_shape=(like,) * outputs,
        grid=(like.shape[0] // ROWS,),
        in_specs=(block,) * len(inputs),
        out_specs=(block,) * outputs,
    )(*inputs)


@jax.custom_vjp
def gated(x, gate):
    return by_blocks(gate_kernel, (x, gate), 1)[0]


gated.defvjp(
    lambda x, gate: (gated(x, gate), (x, gate)),
    lambda saved, grad: by_blocks(gate_backward_kernel, (*saved, grad), 2),
)


def main():
    torch.manual_seed(0)
    layer = torch.nn.Linear(WIDTH, 2 * WIDTH).to("lazytpu")
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    x = torch.randn(64, WIDTH).to("lazytpu")
    losses = []
    for _ in range(30):
        loss = (lazytpu.call_jax(gated, *layer(x).chunk(2, dim=1)) - x.relu()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        losses.append(loss.item())
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    return losses


if __name__ == "__main__":
    main()
