"""The instruction that stands for an attention kernel, until `passes/attention.py` writes the call.

It stays one instruction through padding and partitioning, which know its tensors by their axes.
"""

from typing import NamedTuple

ATTENTION = "lazytpu.attention"
#: The ops of attention whose scores a traced function changes.
FLEX, FLEX_BACKWARD = "flex_attention", "flex_attention_backward"

Window = tuple[int | None, int | None]
"""How many keys a query sees before its diagonal, and after it. `None` is all of them."""
EVERYTHING: Window = (None, None)
CAUSAL: Window = (None, 0)

#: The axes of each operand and result: batch, heads, groups of heads that share their keys,
#: queries, keys, and the features of keys and of values. A mask may have 1 along any axis.
AXES = {
    "q": "bhqd",
    "k": "bgkd",
    "v": "bgke",
    "mask": "bhqk",
    "q_segments": "bq",
    "k_segments": "bk",
    "diagonal": "bq",
    # How many queries and keys are not padding.
    "lengths": "-",
    # Dropout: its seed, the chance and the gain of a kept weight, and the two words of each row's
    # position in the random stream.
    "seed": "-",
    "rates": "-",
    "low": "bhq",
    "high": "bhq",
    # Results of the forward pass, and gradients.
    "out": "bhqe",
    "top": "bhq",
    "total": "bhq",
    "grad": "bhqe",
    "total_grad": "bhq",
}


def results_of(operands: tuple[str, ...]) -> tuple[str, ...]:
    """Given a gradient, the kernel is the backward pass, and gives those of its inputs."""
    return ("q", "k", "v") if "grad" in operands else ("out", "top", "total")


class Kernel(NamedTuple):
    """What a compiler accepts or refuses as a whole."""

    name: str
    """Its first word is a module of `runtime/attention/`."""
    platform: str
    chip: str
    dtype: str
    width: int

    def __str__(self) -> str:
        return f"the attention kernel for {self.dtype} heads of {self.width} ({self.name})"


#: Those that a compiler has refused in this process. Later programs do without them.
refused: set[Kernel] = set()
