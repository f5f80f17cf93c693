"""Symbolic sizes: code that runs once on them leaves formulas and guards for other sizes.

A `Size` stands in for an `int`, and has a value in each of a few samples. Arithmetic on it gives
another `Size`. A comparison gives a plain `bool`, and leaves a guard. Anything else that needs the
value, such as `range(size)`, *pins* it: the guard is then that the value never changes.

`Size` does not subclass `int`, because C code would read such an object without a guard.
"""

from __future__ import annotations

import math
import operator
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

Column = tuple[Any, ...]
"""One quantity's value in each sample."""

#: How a size appears in text, so that an error message can be completed for later sizes.
PLACEHOLDER = re.compile("\N{OBJECT REPLACEMENT CHARACTER}([0-9]+);")


class DivergedError(Exception):
    """A guard fails on some samples, so they take another path through the code than the first."""

    def __init__(self, agrees: Sequence[bool]) -> None:
        self.agrees = agrees
        #: The node whose lowering left the guard, if the caller knows it.
        self.node: int | None = None


class _Binding(threading.local):
    #: The inputs' values, inside `call_with`. Sizes then behave as plain numbers.
    inputs: Any = None


class SizeEnv:
    """The sizes of one trace, and the guards on them."""

    def __init__(self, samples: int = 1) -> None:
        self.samples = samples
        self.inputs: list[Size] = []
        self.has_placeholders = False
        self.binding = _Binding()
        self._sizes: list[Size] = []
        self._by_expression: dict[str, Size] = {}
        self._by_column: dict[tuple[type, Column], Size] = {}
        self._pinned: set[int] = set()
        self._names: dict[int, str] = {}
        self._scope: dict[str, Any] = {}

    def symbol(self, column: Column) -> Size:
        """The size with these values. If there is none yet, it is a new input."""
        key = (type(column[0]), column)
        if key not in self._by_column:
            position = len(self.inputs)
            size = self._add(
                f"inputs[{position}]", column, lambda: self.binding.inputs[position], ()
            )
            self.inputs.append(self._by_column.setdefault(key, size))
        return self._by_column[key]

    def derive(self, fn: Callable[..., Any], args: Sequence[Any], infix: str = "") -> Size:
        parts = [self._text(arg) for arg in args]
        text = f" {infix} ".join(parts) if infix else f"{self._text(fn)}({', '.join(parts)})"
        if text in self._by_expression:
            return self._by_expression[text]
        rows = zip(
            *(x.column if type(x) is Size else (x,) * self.samples for x in args), strict=True
        )
        if infix:
            return self._add(text, tuple([fn(*row) for row in rows]), fn, args)
        # `fn` may be a closure over other sizes.
        column = [self.call_with(self.sample(i), fn, *row) for i, row in enumerate(rows)]
        return self._add(text, tuple(column), fn, args)

    def sample(self, index: int) -> list[Any]:
        return [size.column[index] for size in self.inputs]

    def pin(self, size: Size) -> Any:
        if size.varies:
            raise DivergedError([bool(value == size.column[0]) for value in size.column])
        self._pinned.add(size.index)
        return size.column[0]

    def call_with(self, inputs: Sequence[Any], fn: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that holds sizes, as if they were the numbers that these inputs give."""
        outer, self.binding.inputs = self.binding.inputs, inputs
        try:
            return _value(fn(*args))
        finally:
            self.binding.inputs = outer

    def completed(self, text: str, inputs: Sequence[Any]) -> str:
        """The text with the values of the sizes that were formatted into it."""
        return self.call_with(inputs, PLACEHOLDER.sub, lambda x: str(self._sizes[int(x[1])]), text)

    def compile(self, outputs: Any) -> Callable[[Sequence[Any]], Any]:
        """A function from the inputs to the outputs' values. It gives `None` if a guard fails.

        `outputs` is any nest of tuples, lists and dicts.
        """
        returned = f"return {self._text(outputs)}"
        needed, lines = {int(x) for x in re.findall(r"\bv([0-9]+)", returned)}, [returned]
        for size in reversed(self._sizes):
            if size.index in self._pinned:
                lines.append(f"if v{size.index} != {self._text(size.column[0])}: return None")
            elif size.index not in needed:
                continue
            lines.append(f"v{size.index} = {size.expression}")
            needed.update(arg.index for arg in size.args if type(arg) is Size)
        text = "\n    ".join(["def evaluate(inputs):", *reversed(lines)])
        exec(compile(text, __file__, "exec"), self._scope)  # `jit` takes "<string>" for a user's
        evaluate = self._scope.pop("evaluate")

        def guarded(inputs: Sequence[Any]) -> Any:
            try:
                return self.call_with(inputs, evaluate, inputs)
            except Exception:  # the traced code would have raised too, as by dividing by zero
                return None

        return guarded

    def _add(self, text: str, column: Column, fn: Callable[..., Any], args: Sequence[Any]) -> Size:
        size = self._by_expression[text] = Size(self, len(self._sizes), text, column, fn, args)
        self._sizes.append(size)
        return size

    def _text(self, x: Any) -> str:
        kind = type(x)
        if kind is Size:
            return f"v{x.index}"
        if kind is int or kind is bool:
            return f"({x})"
        if kind is tuple or kind is list:
            items = "".join([f"{self._text(item)}, " for item in x])
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return f"dict({self._text([*x.items()])})"
        name = self._names.setdefault(id(x), f"c{len(self._names)}")
        self._scope[name] = x
        return name


def _value(x: Any) -> Any:
    """Inside `call_with`."""
    return x.fn(*map(_value, x.args)) if type(x) is Size else x


def _binary(fn: Callable[..., Any], infix: str, reflected: bool = False, unit: Any = None) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float | complex):
            return NotImplemented
        if type(other) is int and other == unit:
            return self
        args = (other, self) if reflected else (self, other)
        if self.env.binding.inputs is not None:
            return fn(*map(_value, args))
        return self.env.derive(fn, args, infix)

    return method


def _comparison(fn: Callable[..., Any], infix: str) -> Any:
    compare = _binary(fn, infix)
    return lambda self, other: pinned(compare(self, other))


class Size:
    """An expression in an environment's inputs. It can also hold a float or a table."""

    __slots__ = ("args", "column", "env", "expression", "fn", "index")

    def __init__(
        self,
        env: SizeEnv,
        index: int,
        expression: str,
        column: Column,
        fn: Any,
        args: Sequence[Any],
    ) -> None:
        self.env, self.index, self.expression = env, index, expression
        self.column, self.fn, self.args = column, fn, args

    @property
    def varies(self) -> bool:
        return self.column.count(self.column[0]) < len(self.column)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` takes the branch that the value would."""
        return type(self.column[0])

    def __getattr__(self, name: str) -> Any:
        getattr(self.column[0], name)  # a missing attribute pins nothing
        return getattr(pinned(self), name)

    def __format__(self, spec: str) -> str:
        if spec or self.env.binding.inputs is not None:
            return format(pinned(self), spec)
        self.env.has_placeholders = True
        return f"\N{OBJECT REPLACEMENT CHARACTER}{self.index};"

    def __repr__(self) -> str:
        return format(self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __neg__(self) -> Any:
        return lift(operator.neg, self)

    def __abs__(self) -> Any:
        return lift(abs, self)

    def __ceil__(self) -> Any:
        return lift(math.ceil, self)

    def __floor__(self) -> Any:
        return lift(math.floor, self)

    # A cache would keep a size beyond its trace, and a miss in a set would leave no guard.
    __hash__ = None  # type: ignore[assignment]
    __add__, __radd__ = (_binary(operator.add, "+", side, unit=0) for side in (False, True))
    __mul__, __rmul__ = (_binary(operator.mul, "*", side, unit=1) for side in (False, True))
    __sub__, __rsub__ = _binary(operator.sub, "-", unit=0), _binary(operator.sub, "-", True)
    __truediv__, __rtruediv__ = (_binary(operator.truediv, "/", side) for side in (False, True))
    __floordiv__, __rfloordiv__ = (_binary(operator.floordiv, "//", side) for side in (False, True))
    __mod__, __rmod__ = (_binary(operator.mod, "%", side) for side in (False, True))
    __pow__, __rpow__ = (_binary(operator.pow, "**", side) for side in (False, True))
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")


def lift(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` with no guard: for other sizes it is computed again. It must be pure."""
    for arg in args:
        if type(arg) is Size:
            return (
                fn(*map(_value, args))
                if arg.env.binding.inputs is not None
                else arg.env.derive(fn, args)
            )
    return fn(*args)


def pinned(x: Any) -> Any:
    """The plain value, with a guard that it stays the same."""
    if type(x) is not Size:
        return x
    return x.env.pin(x) if x.env.binding.inputs is None else _value(x)


def example(x: Any) -> Any:
    """The value in the first sample, with no guard."""
    return x.column[0] if type(x) is Size else x


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal in every sample. Only `True` leaves a guard.

    It is for short cuts, where the long way is right for equal sizes too.
    """
    pairs = [*zip(a, b, strict=False)] if isinstance(a, tuple) else [(a, b)]
    if isinstance(a, tuple) and len(a) != len(b):
        return False
    for x, y in pairs:
        columns = [z.column if type(z) is Size else (z,) for z in (x, y)]
        if x is not y and columns[0] != columns[1] and len({*columns[0], *columns[1]}) > 1:
            return False
    return bool(a == b)


def is_one(size: Any) -> bool:
    """`same(size, 1)`. A size that is only sometimes 1 then takes the way of all the others."""
    return same(size, 1) if type(size) is Size else bool(size == 1)
