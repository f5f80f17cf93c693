"""The calls that a replay makes again. Their results must be of the same form."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.ir import installed
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay import live, modes, origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing.variables import Tracked
from lazytpu.replay.origins import Origin
from lazytpu.replay.plans.code import Code, Statement, call, lines, same_value
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder


class LiveCall:
    """Make it just before the function runs. Nothing is traced until it has ended."""

    def __init__(self, recorder: Recorder, invocation: Invocation, is_direct: bool = True) -> None:
        """A call that is not direct is the runtime's, whose modes are none of the function's."""
        function, args, kwargs, role = invocation
        self._recorder, self.role, self.code = recorder, role, getattr(function, "__code__", None)
        if role is Role.UPDATE:
            recorder.host.check()
        if role not in (Role.UPLOAD, Role.OUTPUT):
            recorder.cut(with_writes=role is not Role.PLACE)
        self._call = Code(
            "{}(*{}, **{})", function, *map(recorder.registry.argument, (args, kwargs))
        )
        leaves = [recorder.variables.find(x) for x in leaves_of((args, kwargs))]
        now = modes.local()
        if role is Role.UPLOAD and not any(torch.is_tensor(x) and x.requires_grad for x in leaves):
            now = now._replace(grad=recorder.modes.grad)  # it then makes no difference
        if is_direct and now != recorder.modes:
            self._call = Code("{}({}, lambda: {})", modes.call_under, now, self._call)
        #: Whether an argument keeps it out of the prologue.
        self.is_late = any(
            getattr(x, "is_late", 0) is True or isinstance(x, torch.Generator) for x in leaves
        )
        self._hosts = list(filter(kinds.is_host_tensor, leaves))
        self._changed = live.changed_by(function, args)
        self._epoch, self.tape_length = state.tape.epoch, len(state.tape.entries)
        may_launch = role in (Role.LAUNCH, Role.READ, Role.UPDATE)
        self._alive = recorder.registry.live_storages() if may_launch else None
        self._foreign: CodeType | None = None
        self.statement = Statement(self._call, needs_tape=role is not Role.OUTPUT)
        recorder.live_call = self

    def note_frame(self, frame: FrameType, origin: Origin) -> None:
        """For each Python function that it runs."""
        if origin is Origin.USER or (origin is Origin.LIBRARY and self._is_foreign(frame)):
            self._foreign = frame.f_code

    def _is_foreign(self, frame: Any) -> bool:
        """A framework's method may use any library. PyTorch uses none, and the runtime its own."""
        files = frame.f_code.co_filename, self.code.co_filename if self.code else torch.__file__
        if [installed.package_of(file) == "torch" for file in files] != [False, True]:
            return False
        while origins.of_frame(frame) in (Origin.LIBRARY, Origin.SUPPORT) and not frame.f_trace:
            frame = frame.f_back
        return origins.of_frame(frame) is not Origin.RUNTIME

    def end_output(self) -> None:
        self._recorder.live_call, self.statement.is_output = None, True
        self._recorder.add(self.statement, is_in_order=True)

    def end_function(self, result: Any) -> None:
        """For a function that is declared to be live."""
        recorder, host = self._recorder, self._recorder.host
        is_foreign, self._foreign = self._foreign is not None and self.role is Role.UPDATE, None
        self.end(result, is_late=False, is_in_order=True, may_track=False)
        made = list(filter(kinds.is_host_tensor, leaves_of(result)))
        host.note_in_order(self._hosts, made)
        for tensor in made if self.role is Role.READ else ():
            host.pin_contents(tensor)
        if self.role is Role.UPDATE:
            recorder.is_committed = True
            recorder.state.pass_over(self._changed, is_foreign, self.code)
            host.after_update(is_foreign)

    def end(
        self, result: Any, is_late: bool, is_in_order: bool, may_track: bool = True
    ) -> Tracked | None:
        """`is_late` says that the result depends on a read from the device."""
        recorder, statement, tracked = self._recorder, self.statement, None
        recorder.live_call = None
        if self._foreign is not None:
            raise NotReplayableError(
                f"a call on the CPU runs the Python of `{self._foreign.co_qualname}`"
            )
        if may_track and type(result) in (float, int, bool):
            tracked = Tracked(result, recorder.registry.allocate(), is_late=is_in_order)
            statement.code = Code("{} = {}", tracked.register, self._call)
            statement.check = Code("type({}) is {}", tracked.register, type(result))
        else:
            leaves = list(leaves_of(result))
            first = Code("x = [*{}]", call(leaves_of, self._call))
            statement.code = lines([first, *(y for x in enumerate(leaves) for y in self._bind(*x))])
            statement.check = Code("{}({}(x), {})", same_value, forms_of, forms_of(leaves))
            statement.may_differ |= is_late and any(map(kinds.is_value, leaves[len(leaves) > 1 :]))
        statement.alive = None if state.tape.epoch is self._epoch else self._alive
        recorder.add(statement, is_in_order)
        if self.role is not Role.UPLOAD:
            recorder.cutter.begin()
        return tracked

    def _bind(self, position: int, leaf: Any) -> Iterator[Code]:
        """A slice, so that a result of another length reaches the check."""
        registry, taken = self._recorder.registry, Code("(x[{}:] or [None])[0]", position)
        if isinstance(leaf, torch.Tensor | torch._C.Generator):
            if not registry.find(leaf):
                yield Code("{} = {}", registry.add(leaf), taken)
            storage = ref_of(leaf)[0] if isinstance(leaf, LazyTPUTensor) else None
            if storage and not registry.find_storage(weakref.ref(storage)):
                yield Code("{} = {}[0]", registry.add_storage(storage), call(ref_of, taken))
        elif not (kinds.is_constant(leaf) or kinds.is_value(leaf)):
            raise NotReplayableError(
                f"it takes a {type(leaf).__name__} from a tensor or a live call"
            )


def leaves_of(result: Any) -> Iterator[Any]:
    """With the length of each container, ahead of its items."""
    if places.base_of(result):
        contents = places.contents_of(result)
        yield len(contents)
        for item in contents:
            yield from leaves_of(item)
    else:
        yield result


def forms_of(leaves: list[Any]) -> tuple[Any, ...]:
    """All that the rest of the function may depend on."""
    return tuple(map(_form_of, leaves))


def _form_of(leaf: Any) -> Any:
    if isinstance(leaf, LazyTPUTensor):
        storage, layout, offset = ref_of(leaf)
        return storage.layout, layout, offset
    if isinstance(leaf, torch.Tensor):
        return kinds.form_of(leaf)
    return type(leaf) if isinstance(leaf, torch._C.Generator) else leaf
