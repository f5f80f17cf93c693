"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").

Each element's bits depend only on the key and its own position. So the stream is the same on every
platform, and each shard of a sharded tensor can compute its own part.
"""

import torch

from lazytpu.hlo.elementwise import bitcast
from lazytpu.hlo.shapes import select, stack
from lazytpu.hlo.value import Value
from lazytpu.ir.types import Shape, contiguous_strides

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_DRAW_SHIFT = 10  # leaves 42 bits of the counter for the position


def threefry(key: tuple[Value, Value], x: Value, y: Value) -> tuple[Value, Value]:
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = x + schedule[0], y + schedule[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def random_bits(key: tuple[Value, Value], draw: int, shape: Shape) -> tuple[Value, Value]:
    """Two uint32 values of this shape. Each `draw` under one key is a stream of its own."""
    b, strides = key[0].builder, contiguous_strides(shape)
    large = bool(shape) and shape[0] * strides[0] > 2**32
    dtype = torch.uint64 if large else torch.uint32
    position = b.full(shape, 0, dtype)
    for dim, stride in enumerate(strides):
        position = position + b.iota(shape, dim, dtype) * stride
    high = b.full(shape, draw << _DRAW_SHIFT, torch.uint32)
    if large:
        high = high | (position >> 32).to(torch.uint32)
    return threefry(key, position.to(torch.uint32), high)


def seed_of(key: tuple[Value, Value], draw: int) -> Value:
    """A stream as three int32 elements, which one op can hand to another."""
    return bitcast(stack([*key, key[0].builder.constant(draw, torch.uint32)], 0), torch.int32)


def random_bits_at(seed: Value, start: Value, offset: Value) -> tuple[Value, Value]:
    """The elements of `random_bits` at positions `start + offset`. Only `start` has 64 bits."""
    first, second, draw = (select(bitcast(seed, torch.uint32), 0, index) for index in range(3))
    low, high = start.to(torch.uint32), (start >> 32).to(torch.uint32)
    position = low + offset.to(torch.uint32)
    high = (high + (position < low).to(torch.uint32)) | (draw << _DRAW_SHIFT)
    return threefry((first, second), position, high)
