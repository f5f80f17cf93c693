"""Why one step could not use another's program."""

from collections import Counter
from collections.abc import Iterator

from lazytpu.diagnostics.printing import arguments_of, constant_text, op_name
from lazytpu.diagnostics.recompiles import calls, outlines
from lazytpu.diagnostics.recompiles.causes import HARMLESS, Change
from lazytpu.diagnostics.recompiles.outlines import GLUE, Outline, Pairs
from lazytpu.ir import Node, NumberRef, locations, primitives
from lazytpu.ir.sharding import Sharding, describe_mesh
from lazytpu.ir.source import OPTIMIZER


def between(old: Outline, new: Outline) -> list[Change]:
    """The causes, in program order. What merely follows from one of them is left out."""
    if old.recording.entries == new.recording.entries:
        return [next(_numbers(old, new), None) or _outputs(old, new)]
    pairs = outlines.pair(old, new)
    placed = [*calls.changed_calls(old, new, pairs), *_structure(old, new, pairs)]
    changes = [change for _, change in sorted(placed, key=lambda item: item[0])]
    real = [change for change in changes if change.kind not in HARMLESS]
    return real or changes[:1] or [_wiring(old, new, pairs)]


def _structure(old: Outline, new: Outline, pairs: Pairs) -> Iterator[tuple[int, Change]]:
    """The ops that only one of the two has."""
    skipped = OPTIMIZER if outlines.optimizer_warmed_up(old, new) else None
    if skipped:
        source = new.optimizer_ops()[0].source
        yield 0, Change("warm-up", "the optimizer made its state on its first step", source)

    def unpaired(side: Outline, paired: set[int]) -> list[Node]:
        alone = side.live - paired
        return [n for n in side.ops.values() if n.value in alone and n.phase != skipped]

    gone = unpaired(old, {a.value for a, _ in pairs})
    added = unpaired(new, {b.value for _, b in pairs})
    start = min((a.value for a, _ in pairs), default=0)
    setup = [node for node in gone if node.value < start]
    if setup and not added and not _reads_an_input(old, setup[0]):
        text = f"the earlier step began with {_some(setup)}, and this one does not"
        yield 0, Change("warm-up", text, setup[0].source)
        gone = gone[len(setup) :]
    if not gone and not added:
        return

    node = (added or gone)[0]
    before = (b.value for a, b in pairs if a.value < node.value)
    position = node.value if added else max(before, default=-1) + 1
    place = (node.op.name, locations.key_of(node.source))
    if old.places[place] and new.places[place]:
        was, now = (locations.counted(side.places[place], "time") for side in (old, new))
        kind, text = "loop", f"{op_name(node.op)} ran {was} and now runs {now}"
    elif added and gone:
        line = locations.innermost(gone[0].source) if gone[0].source else "before"
        kind, text = "branch", f"in place of {_some(gone)} from {line}, it runs {_some(added)}"
    elif added:
        kind, text = "branch", f"it now also runs {_some(added)}"
    else:
        kind, text = "branch", f"it no longer runs {_some(gone)}"
    yield position, Change(kind, text, node.source)


def _reads_an_input(side: Outline, node: Node) -> bool:
    return any(side.chain(value)[0].op.target == primitives.INPUT for value in node.operands)


def _some(nodes: list[Node]) -> str:
    more = f" and {locations.counted(len(nodes) - 1, 'more op')}" if len(nodes) > 1 else ""
    return op_name(nodes[0].op) + more


def _numbers(old: Outline, new: Outline) -> Iterator[Change]:
    assumed, numbers = old.interface.assumptions, new.recording.numbers
    broken = [slot for guard in assumed.guards if not guard.holds(numbers) for slot in guard.slots]
    nodes = {node.value: node for node in new.recording.nodes()}
    for kind, slots in (("fixed number", broken), ("dynamic number", assumed.moved(numbers))):
        for value, index in sorted(slots):
            if nodes[value].op.specializes:  # the call's own numbers come before its body's
                pairs = enumerate(zip(old.recording.numbers[value], numbers[value], strict=True))
                index = next((i for i, (was, now) in pairs if repr(was) != repr(now)), index)
            was, now = old.recording.numbers[value][index], numbers[value][index]
            if repr(was) != repr(now):
                node = nodes[value]
                names = [n for n, arg, _ in arguments_of(node.op) if arg == NumberRef(index)]
                what = f"{names[0] if names else 'a number'} of {op_name(node.op)}"
                if node.op.target in (primitives.VIEW, primitives.WRITE):
                    what = "the offset of a view"
                text = f"{what} was {constant_text(was)} and is now {constant_text(now)}"
                yield Change(kind, text, node.source)


def _outputs(old: Outline, new: Outline) -> Change:
    """The recordings and their numbers agree, so look at what the barrier asked for."""
    placements = [dict(side.out_spec.sharded_inputs()) for side in (old, new)]
    for value in sorted({*placements[0], *placements[1]} & new.live):
        if placements[0].get(value) != placements[1].get(value):
            was, now = (_placement(inputs.get(value)) for inputs in placements)
            node = new.producers[value]
            text = f"an input of type {node.op.results[0].type} was {was} and is now {now}"
            return Change("sharding", text, node.source)
    before, after = Counter(old.out_spec.outputs), Counter(new.out_spec.outputs)
    for values, verb in ((after - before, "now"), (before - after, "no longer")):
        if values:
            node = new.producers[min(values)]
            more = f" (like {locations.counted(len(values) - 1, 'other')})" * (len(values) > 1)
            text = f"the result of {op_name(node.op)}{more} is {verb} held at the barrier"
            return Change("outputs", text, node.source)
    if old.code == new.code:
        return Change("evicted", "its program had been dropped from the cache in memory", None)
    if old.out_spec.donors != new.out_spec.donors:
        return Change("outputs", "other tensors are updated in place", None)
    return Change("sharding", "its results are sharded in another way", None)


def _placement(sharding: Sharding | None) -> str:
    if sharding is None:
        return "on one device"
    return f"{'sharded as ' * sharding.is_split}{sharding} on {describe_mesh(sharding.mesh)}"


def _wiring(old: Outline, new: Outline, pairs: Pairs) -> Change:
    """The ops are the same, so look at what connects them."""
    origins: dict[int, int] = {}
    met: dict[int, int] = {}
    for a, b in pairs:
        if b.value not in new.live:
            continue
        for x, y in zip(a.operands, b.operands, strict=False):
            before, after = old.chain(x), new.chain(y)
            first, second = before[0], after[0]
            if (first.op.target == primitives.INPUT) != (second.op.target == primitives.INPUT):
                now = "an input" if second.op.target == primitives.INPUT else "computed in the step"
                return Change("wiring", f"an operand of {op_name(b.op)} is now {now}", b.source)
            if change := calls.restrided(first, second, b):
                return change
            crossed = origins.setdefault(first.value, second.value) != second.value
            if crossed or met.setdefault(second.value, first.value) != first.value:
                return Change("wiring", f"{op_name(b.op)} is given another tensor", b.source)
            if [node.op for node in before[1:]] != [node.op for node in after[1:]]:
                text = f"an operand of {op_name(b.op)} is viewed or converted in another way"
                return Change("wiring", text, b.source)
        origins[a.value], met[b.value] = b.value, a.value
    for x, y in zip(old.out_spec.outputs, new.out_spec.outputs, strict=False):
        before, after = old.chain(x), new.chain(y)
        for a, b in ((before[0], after[0]), (before[-1], after[-1])):
            if a.op.target in GLUE and (was := a.op.results[0].type) != b.op.results[0].type:
                return calls.retyped("a copied tensor", was, b.op.results[0].type, b.source)
    return Change("outputs", "other tensors are held at the barrier", None)
