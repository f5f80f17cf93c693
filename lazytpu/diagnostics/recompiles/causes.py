"""The kinds of change that cost a compile."""

from dataclasses import dataclass

from lazytpu.ir import locations
from lazytpu.ir.source import RawSource

#: What to do about each kind of change.
ADVICE = {
    "shape": (
        "This step is not padded, so each shape needs its own program. Pad to a few fixed sizes, "
        "or drop the last batch."
    ),
    "growth": (
        "This step is not padded, so a tensor that grows needs a new program at each size. "
        "Allocate it once at its full size and write into it, as a static cache does."
    ),
    "new size": "If the size keeps changing and the ops stay the same, the step is padded.",
    "dtype": "Convert to one dtype before the step, and use the same autocast on each step.",
    "layout": "The same values lie in memory in another order. Call .contiguous() on the source.",
    "argument": "It is built into the program. Keep it fixed, or use only a few values.",
    "fixed number": "This op builds that number into the program. Keep it fixed, or pass a tensor.",
    "dynamic number": "This happens once: the number is now an input, and can change freely.",
    "setting": "Set it once, before the first step.",
    "branch": (
        "Each path through the code needs its own program. A few paths are harmless; "
        "for many, compute both sides and choose with torch.where."
    ),
    "loop": (
        "Each length needs its own program, until the step is cut into pieces: by default, once it "
        "is seen to keep differing. Fix the count, or call mark_step() in the loop, to spare those."
    ),
    "new piece": "The step ran in pieces, and only those not seen before were compiled.",
    "warm-up": "This happens once, and needs no fix.",
    "wiring": "Pass tensors in the same roles on each step.",
    "outputs": (
        "Each tensor that is still held at the barrier is an output of the program. "
        "Hold the same ones on each step, and del those that you do not need."
    ),
    "sharding": "Shard each tensor before the first step, and in the same way on each step.",
    "unknown": "Compare str(lazytpu.last_graph()) from two steps.",
    "evicted": "Too many programs are in use. Remove the other causes of recompiles.",
}
#: These happen once, and need no action.
HARMLESS = ("warm-up", "dynamic number", "new size", "new piece")


@dataclass(frozen=True)
class Change:
    kind: str
    text: str
    source: RawSource | None

    def __str__(self) -> str:
        return self.text + (f", at {locations.quoted(self.source)}" if self.source else "")
