"""What to tell a user who cannot edit the line at fault, because it is in a library."""

import sys
from dataclasses import dataclass
from types import FrameType

import torch

from lazytpu.diagnostics.recompiles.causes import ADVICE, HARMLESS
from lazytpu.ir import source

#: A library's loop has this many programs or fewer when all is well.
_FEW_PROGRAMS = 4
#: Padding makes fewer than this for one line, unless it is failing to find what sizes share.
_MOST_PADDED_PROGRAMS = 40
#: The user mends these in what a library is given. The others lie in the library's own code.
_OF_INPUTS = ("shape", "dtype", "layout", "sharding", "setting", "evicted")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


@dataclass(frozen=True)
class Loop:
    """A library's loop over steps, and its settings."""

    name: str
    for_shapes: str
    for_reads: str
    """Empty if no setting spares them."""
    readers: tuple[str, ...] = ()
    """If given, that advice holds only for reads inside these functions."""


_PAD_PROMPTS = (
    'Pad prompts to a few lengths, with tokenizer(..., padding=True, padding_side="left", '
    "pad_to_multiple_of=64), and keep the batch size and max_new_tokens fixed."
)
GENERATE = Loop(
    "generate()",
    "generate() grows its cache by one token a step, and each size needs its own program. "
    'Use the static cache: model.generate(..., cache_implementation="static").',
    "",
)
_STATIC_GENERATE = Loop("generate()", f"Each shape needs its own program. {_PAD_PROMPTS}", "")
_CONTINUOUS_BATCHING = Loop(
    "continuous batching",
    "Each size of batch needs its own program. Leave LAZYTPU_PADDING on, so that they share a few.",
    "",
)
_TRAINER = Loop(
    "Trainer",
    "Each shape of batch needs its own program. Give the data collator pad_to_multiple_of=64, or "
    'tokenize with padding="max_length", and set TrainingArguments(dataloader_drop_last=True).',
    "Trainer reads each time that it logs or evaluates. Raise logging_steps and eval_steps in "
    "TrainingArguments.",
    ("_maybe_log_save_evaluate", "log", "evaluate", "predict"),
)
_LIGHTNING = Loop(
    "Lightning",
    "Each shape of batch needs its own program. Pad to a few fixed sizes in the DataLoader's "
    "collate_fn, and give it drop_last=True.",
    "Lightning reads what it logs and what its progress bar shows. Raise "
    "Trainer(log_every_n_steps=...), and call self.log() with prog_bar=False.",
)
_KERAS = Loop(
    "Keras",
    "Each shape of batch needs its own program. Pad to a few fixed sizes, and use a number of "
    "samples that batch_size divides.",
    "Keras reads for its progress bar and for callbacks that look at each batch. Pass verbose=0, "
    "and use callbacks that look only at epochs.",
)
#: By function, and then by package.
_LOOPS = {
    "generate": {"transformers": GENERATE},
    "_generate": {"lazytpu": GENERATE},
    "run_decoder": {"lazytpu": _STATIC_GENERATE},  # it pads the cache itself
    "_run_generation_loop": {"transformers": _CONTINUOUS_BATCHING},
    "train": {"transformers": _TRAINER},
    "fit": {"keras": _KERAS},
    "evaluate": {"transformers": _TRAINER, "keras": _KERAS},
    "predict": {"transformers": _TRAINER, "keras": _KERAS},
    "_run_stage": {"lightning": _LIGHTNING, "pytorch_lightning": _LIGHTNING},
}


def running_loop() -> Loop | None:
    """The innermost that is on the stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if loop := _loop_of(frame):
            return _STATIC_GENERATE if loop is GENERATE and _has_static_cache(frame) else loop
        frame = frame.f_back
    return None


def reading_loop() -> Loop | None:
    """The loop whose own code is reading, as opposed to a model or a callback that it runs."""
    frame: FrameType | None = sys._getframe()
    functions = set[str]()
    while frame and frame.f_code is not _MODULE_CALL and not source.is_users(frame.f_code):
        functions.add(frame.f_code.co_name)
        if loop := _loop_of(frame):  # a subclass from another package may read at each step
            return None if loop.readers and functions.isdisjoint(loop.readers) else loop
        frame = frame.f_back
    return None


def _loop_of(frame: FrameType) -> Loop | None:
    loops = _LOOPS.get(frame.f_code.co_name)
    return loops.get(frame.f_globals.get("__name__", "").partition(".")[0]) if loops else None


def _has_static_cache(generate: FrameType) -> bool:
    """The user asks for one by name, or passes one under a name that depends on the version."""
    variables = generate.f_locals
    asked = getattr(variables.get("generation_config"), "cache_implementation", None) or ""
    arguments = variables.get("model_kwargs", {}).values()
    return "static" in asked or any(getattr(x, "is_compileable", False) for x in arguments)


def family(kind: str, library: str | None, loop: Loop | None) -> str:
    """Kinds of change in one family have one cause, as far as the user can act on it."""
    if kind == "growth":
        return "shape"
    return "path" if library and loop and kind not in (*_OF_INPUTS, *HARMLESS) else kind


def for_recompiles(kind: str, count: int, library: str | None, loop: Loop | None) -> str:
    """Empty if nothing needs doing. `library` is the package that holds the op that changed."""
    if kind == "new size" and count > _MOST_PADDED_PROGRAMS:
        return "These sizes are spread too widely to share programs. Round them to a few values."
    if kind == "new piece" and count > _MOST_PADDED_PROGRAMS:
        return "These steps keep joining ops in new ways. Call mark_step() where their paths part."
    if kind in HARMLESS:
        return ""
    if loop and kind in ("shape", "growth"):
        return loop.for_shapes
    if library is None or kind in (*_OF_INPUTS, "outputs"):
        return ADVICE[kind]
    if kind == "growth":
        return f"A tensor grows inside {library}. Look for its option for a static cache, or pad."
    if loop and count <= _FEW_PROGRAMS:
        return ""
    return (
        f"{library} runs other ops when its arguments, its mode or its data differ. A few programs "
        "are harmless; for many, keep its arguments and options the same on each step."
    )


def for_reads(library: str, loop: Loop | None, is_called_by_user: bool) -> str:
    if loop:
        return loop.for_reads
    if library == "transformers" and "lazytpu.integrations.transformers" not in sys.modules:
        return "Import lazytpu.integrations.transformers, which spares the reads of masks."
    options = f"for an option of {library} that makes it check or log less often."
    if is_called_by_user:
        return f"Make this call after mark_step() and on fewer steps, or look {options}"
    return f"Look {options}"
