"""The calls that a replay makes again, since what they do depends on state of their own."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import ASGD, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from lazytpu.ir import installed, source
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay import modes, origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import After, Tracked
from lazytpu.replay.origins import Origin
from lazytpu.replay.plans.code import Code, Statement, call, lines, same_value
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

#: The names of other libraries' live methods, by class. Tracing one must be right too.
METHODS: dict[type, str] = {
    LRScheduler: "step",
    Optimizer: "step",
    AveragedModel: "update_parameters",
}


def is_live_method(name: str, instance: Any) -> bool:
    """An optimizer that reads no tensor is traced, so that a replay only computes its numbers."""
    if not any(name == x and isinstance(instance, cls) for cls, x in METHODS.items()):
        return False
    if not isinstance(instance, Optimizer) or isinstance(instance, ASGD | Adafactor):
        return True
    groups = instance.param_groups
    return any(torch.is_tensor(x) for g in groups for x in (g.get("lr"), *g.get("betas", ())))


def _changed_by(instance: Any) -> list[Any]:
    """The dictionaries in which a live method is known to set values."""
    if isinstance(instance, Optimizer):
        return list(instance.state.values())
    if not isinstance(instance, LRScheduler):
        return []
    inner = [x for each in getattr(instance, "_schedulers", ()) for x in _changed_by(each)]
    return [vars(instance), *instance.optimizer.param_groups, *inner]


class LiveCall:
    """Make it just before the function runs. Nothing is traced until it has ended."""

    def __init__(
        self, r: Part, function: Any, args: Any, kwargs: Any, role: Role, is_direct: bool = True
    ) -> None:
        """A call that is not direct is the runtime's, whose modes are none of the function's."""
        self._r, self.role, self._function, registry = r, role, function, r.registry
        self.owner, self.name = type(args and args[0]), getattr(function, "__qualname__", "a call")
        if role is Role.UPDATE:
            r.host.check()
        if role not in (Role.UPLOAD, Role.OUTPUT):
            r.recorder.cut(with_writes=role is not Role.PLACE)
        given = tuple(args), kwargs
        self._call = Code("{}(*{}, **{})", function, *map(registry.argument, given))
        self.leaves, now = [r.variables.find(x) for x in leaves_of(given)], modes.Local.now()
        if role is Role.UPLOAD and not any(
            torch.is_tensor(x) and x.requires_grad for x in self.leaves
        ):
            now = now._replace(grad=r.recorder.modes.grad)  # it then makes no difference
        if is_direct and now != r.recorder.modes:
            self._call = Code("{}.call(lambda: {})", now, self._call)
        self._changed = _changed_by(args[0]) if role is Role.UPDATE and args else []
        self._epoch, self.tape_length = state.tape.epoch, len(state.tape.entries)
        may_launch = role in (Role.LAUNCH, Role.READ, Role.UPDATE)
        made = registry.storages.values() if may_launch else ()
        self._alive = frozenset(register for storage, register in made if storage())
        self._foreign: str | None = None
        self.statement = Statement(
            self._call, site=source.here(), needs_tape=role is not Role.OUTPUT
        )
        r.recorder.live_call = self

    def after(self, finish: Callable[[Any], Any]) -> After:
        error = NotReplayableError(f"`{self.name}` raised an error", "", self.statement.site)
        return After(finish, lambda: self._r.recorder.refuse(error))

    def note_frame(self, frame: Any, origin: Origin) -> None:
        """For each Python function that it runs. A framework's method may use any library."""
        own = getattr(self._function, "__code__", None)
        files = frame.f_code.co_filename, own.co_filename if own else torch.__file__
        name, is_foreign = frame.f_code.co_qualname, origin is Origin.USER
        if origin is Origin.LIBRARY and [installed.package_of(x) == "torch" for x in files] == [
            0,
            1,
        ]:
            while origins.of_frame(frame) in (Origin.LIBRARY, Origin.SUPPORT) and not frame.f_trace:
                frame = frame.f_back
            is_foreign = origins.of_frame(frame) is not Origin.RUNTIME
        self._foreign = name if is_foreign else self._foreign

    def end_output(self) -> None:
        self._r.recorder.live_call, self.statement.is_output = None, True
        self._r.recorder.add(self.statement, is_in_order=True)

    def end_function(self, result: Any) -> None:
        """For a live function or method."""
        r, is_foreign, self._foreign = self._r, self._foreign is not None, None
        hosts, made = ([*filter(kinds.is_host_tensor, x)] for x in (self.leaves, leaves_of(result)))
        self.end(result, is_late=False, is_in_order=True, may_track=False)
        r.host.note_in_order(hosts, made)
        for tensor in made if self.role is Role.READ else ():
            r.host.pin_contents(tensor)
        if self.role is Role.UPDATE:
            r.recorder.is_committed = True
            r.state.pass_over(self._changed, is_foreign, self)
            r.host.after_update(is_foreign)

    def end(self, result: Any, is_late: bool, is_in_order: bool, may_track: bool = True) -> Any:
        """Gives the result's `Tracked`, if any. `is_late` says that it depends on the device."""
        r, statement, tracked = self._r, self.statement, None
        r.recorder.live_call, self.leaves = None, []
        if self._foreign is not None:
            raise NotReplayableError(f"a call on the CPU runs the Python of `{self._foreign}`")
        if may_track and type(result) in (float, int, bool):
            tracked = Tracked(result, r.registry.allocate(), is_late=is_in_order)
            statement.code = Code("{} = {}", tracked.register, self._call)
            statement.check = Code("type({}) is {}", tracked.register, type(result))
        else:
            leaves, first = list(leaves_of(result)), Code("x = [*{}]", call(leaves_of, self._call))
            statement.code = lines([first, *(y for x in enumerate(leaves) for y in self._bind(*x))])
            statement.check = Code("{}({}(x), {})", same_value, _forms_of, _forms_of(leaves))
            statement.may_differ |= is_late and any(map(kinds.is_value, leaves[len(leaves) > 1 :]))
        statement.alive = None if state.tape.epoch is self._epoch else self._alive
        r.recorder.add(statement, is_in_order)
        if self.role is not Role.UPLOAD:
            r.cutter.begin()
        return tracked

    def _bind(self, position: int, leaf: Any) -> Iterator[Code]:
        """It takes the leaf by a slice, so that a result of another length reaches the check."""
        registry, taken = self._r.registry, Code("(x[{}:] or [None])[0]", position)
        if isinstance(leaf, torch.Tensor | torch._C.Generator):
            if not registry.find(leaf):
                yield Code("{} = {}", registry.add(leaf), taken)
            storage = ref_of(leaf)[0] if isinstance(leaf, LazyTPUTensor) else None
            if storage and not registry.find_storage(weakref.ref(storage)):
                yield Code("{} = {}[0]", registry.add_storage(storage), call(ref_of, taken))
        elif not (kinds.is_constant(leaf) or kinds.is_value(leaf)):
            raise NotReplayableError(f"it takes a {type(leaf).__name__} from `{self.name}`")


def leaves_of(result: Any) -> Iterator[Any]:
    """With the length of each container, ahead of its items."""
    contents = places.contents_of(result) if places.base_of(result) else None
    yield result if contents is None else len(contents)
    for item in contents or ():
        yield from leaves_of(item)


def _forms_of(leaves: list[Any]) -> tuple[Any, ...]:
    """All that the rest of the function may depend on."""
    forms = [type(leaf) if isinstance(leaf, torch._C.Generator) else leaf for leaf in leaves]
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, LazyTPUTensor):
            forms[i] = ref_of(leaf)[0].layout, *ref_of(leaf)[1:]
        elif isinstance(leaf, torch.Tensor):
            forms[i] = kinds.form_of(leaf)
    return tuple(forms)
