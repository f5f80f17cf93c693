"""Gets one text for a piece in every rank, if there is one."""

import dataclasses
import json
from collections.abc import Callable

from lazytpu.execute import programs
from lazytpu.execute.program import Artifact, Program
from lazytpu.execute.ranks.offers import Terms
from lazytpu.execute.ranks.pieces import Piece
from lazytpu.ir import Recording, collectives
from lazytpu.ir.numbers import Slot
from lazytpu.lowering.target import Target
from lazytpu.runtime import buffers
from lazytpu.tape.step import Step

Meet = Callable[[str], list[str]]

_PROGRAMS_PER_PIECE = 16


def common_program(
    piece: Piece, step: Step, terms: Terms, target: Target, meet: Meet
) -> Program | None:
    """A number in the text that differs, as a rank's offset does, becomes an input."""
    while True:
        program = _own_program(piece, step, terms, target)
        if len(set(meet(program.artifact.code.digest))) == 1:
            return program
        assumed = program.interface.assumptions
        constants = [(*slot, repr(number)) for slot, number in assumed.constants.items()]
        heard = [json.loads(text) for text in meet(json.dumps([[*assumed.moving], constants]))]
        movings = [frozenset((node, index) for node, index in moving) for moving, _ in heard]
        seen: dict[Slot, set[str]] = {}
        for node, index, number in (row for _, rows in heard for row in rows):
            seen.setdefault((node, index), set()).add(number)
        differing = [slot for slot, numbers in seen.items() if len(numbers) > 1]
        piece.moving = frozenset(differing).union(*movings)
        if all(moving == piece.moving for moving in movings):
            return None


def _own_program(piece: Piece, step: Step, terms: Terms, target: Target) -> Program:
    numbers = step.recording.numbers
    known = piece.programs.setdefault((step.demand, terms.ranks, terms.groups), [])
    for program in known:
        assumed = program.interface.assumptions
        if assumed.moving == piece.moving and assumed.hold(numbers):
            return program
    piece.moving = piece.moving.union(*(x.interface.assumptions.moved(numbers) for x in known))
    entries = list(piece.entries)
    for node, groups in zip(piece.source.collectives, terms.groups, strict=False):
        if (value := piece.own_nodes.get(node)) is not None:
            op, operand = entries[value]
            entries[value] = collectives.among(op, groups), operand
    recording = Recording(entries, numbers, step.recording.sources)
    program = programs.build(recording, step.demand, target, piece.moving)
    code = dataclasses.replace(program.artifact.code, ranks=terms.ranks)
    program.artifact = Artifact(
        code, wrappers=[buffers.own_replica] * len(program.interface.results)
    )
    known[:] = [program, *known[: _PROGRAMS_PER_PIECE - 1]]
    return program
