"""One time step of each kind of recurrent layer, after its matrix products, and its derivative.

`fed` is the input's share of the gates and `recalled` the hidden state's, each with its bias. A
state is the hidden state and, for an LSTM, the cell's. All are (batch, feature), in one dtype.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazytpu import hlo
from lazytpu.hlo.value import Value

State = Sequence[Value]


class CellOutput(NamedTuple):
    state: State
    workspace: Value
    """What the derivative needs, besides the old state."""


class Gradients(NamedTuple):
    fed: Value
    recalled: Value
    state: Sequence[Value | None]
    """Of the old state, but for what reaches it through `recalled`."""


class Cell(NamedTuple):
    forward: Callable[[Value, Value, State], CellOutput]
    backward: Callable[[State, State, Value], Gradients]
    """It takes the new state's gradients, the old state and the workspace."""


def _chunks(x: Value, count: int) -> list[Value]:
    size = x.shape[1] // count
    return [hlo.narrow(x, 1, index * size, (index + 1) * size) for index in range(count)]


def _through_sigmoid(grad: Value, out: Value) -> Value:
    return grad * ((1 - out) * out)


def _through_tanh(grad: Value, out: Value) -> Value:
    return grad * (1 - out * out)


def lstm(fed: Value, recalled: Value, old: State) -> CellOutput:
    admit, keep, new, show = _chunks(fed + recalled, 4)
    admit, keep, show = map(hlo.logistic, (admit, keep, show))
    new = hlo.tanh(new)
    cell = keep * old[-1] + admit * new
    return CellOutput([show * hlo.tanh(cell), cell], hlo.concatenate([admit, keep, new, show], 1))


def lstm_backward(
    grads: State, old: State, workspace: Value, cell: Value | None = None
) -> Gradients:
    """Without the new `cell`, it works that out again."""
    admit, keep, new, show = _chunks(workspace, 4)
    hidden_grad, cell_grad = grads
    squashed = hlo.tanh(keep * old[-1] + admit * new if cell is None else cell)
    cell_grad = cell_grad + _through_tanh(hidden_grad * show, squashed)
    parts = [
        _through_sigmoid(cell_grad * new, admit),
        _through_sigmoid(cell_grad * old[-1], keep),
        _through_tanh(cell_grad * admit, new),
        _through_sigmoid(hidden_grad * squashed, show),
    ]
    gates_grad = hlo.concatenate(parts, 1)
    return Gradients(gates_grad, gates_grad, [None, cell_grad * keep])


def gru(fed: Value, recalled: Value, old: State) -> CellOutput:
    feds, recalls = _chunks(fed, 3), _chunks(recalled, 3)
    reset, keep = (hlo.logistic(feds[gate] + recalls[gate]) for gate in range(2))
    new = hlo.tanh(feds[2] + reset * recalls[2])
    return CellOutput(
        [new + keep * (old[0] - new)], hlo.concatenate([reset, keep, new, recalls[2]], 1)
    )


def gru_backward(grads: State, old: State, workspace: Value) -> Gradients:
    reset, keep, new, recalled = _chunks(workspace, 4)
    new_grad = _through_tanh(grads[0] * (1 - keep), new)
    shared = [
        _through_sigmoid(new_grad * recalled, reset),
        _through_sigmoid(grads[0] * (old[0] - new), keep),
    ]
    gates = [hlo.concatenate([*shared, last], 1) for last in (new_grad, new_grad * reset)]
    return Gradients(gates[0], gates[1], [grads[0] * keep])


def _without_gates(
    activation: Callable[[Value], Value], through: Callable[[Value, Value], Value]
) -> Cell:
    def forward(fed: Value, recalled: Value, old: State) -> CellOutput:
        hidden = activation(fed + recalled)
        return CellOutput([hidden], hidden)

    def backward(grads: State, old: State, hidden: Value) -> Gradients:
        grad = through(grads[0], hidden)
        return Gradients(grad, grad, [None])

    return Cell(forward, backward)


#: By the name of the layer's aten op.
CELLS = {
    "lstm": Cell(lstm, lstm_backward),
    "gru": Cell(gru, gru_backward),
    "rnn_tanh": _without_gates(hlo.tanh, _through_tanh),
    "rnn_relu": _without_gates(
        lambda x: hlo.maximum(x, 0), lambda grad, out: hlo.where(out <= 0, 0, grad)
    ),
}
