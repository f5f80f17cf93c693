import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazytpu.ir import Function, Layout, Op, Recording, primitives

SCALAR = Layout.contiguous((), torch.int64)
INPUT = primitives.input_op(SCALAR)
ADD = Op("add", "add", (SCALAR.type,) * 2, (SCALAR,))
DIVMOD = Op("divmod", "divmod", (SCALAR.type,), (SCALAR,) * 2)
DRAW = Op("draw", "draw", (), (SCALAR,), random=True)


def evaluate(function, inputs):
    """Every value, given those of the inputs."""
    values = dict(inputs)
    for node in function.nodes:
        operands = [values[x] for x in node.operands]
        if node.op is ADD:
            values[node.value] = operands[0] + node.numbers[0] * operands[1]
        elif node.op is DIVMOD:
            values.update(zip(node.results, divmod(operands[0], 7), strict=True))
    return values


@st.composite
def functions(draw):
    recording = Recording([], {}, {})
    for op in [INPUT, *draw(st.lists(st.sampled_from([INPUT, ADD, ADD, DIVMOD]), max_size=20))]:
        known = st.integers(0, max(len(recording.entries) - 1, 0))
        numbers = [draw(st.integers(1, 5))] * (op is ADD)
        recording.append(op, [draw(known) for _ in op.operands], numbers)
    return recording.function(draw(st.lists(st.integers(0, len(recording.entries) - 1))))


def arguments(function):
    return {value: 100 + 13 * value for value in function.inputs}


@settings(derandomize=True, max_examples=60)
@given(functions(), st.integers(0, 20))
def test_the_nodes_after_a_cut_take_what_came_before_as_inputs(function, cut):
    values = evaluate(function, arguments(function))
    later = function.nodes[cut:]
    outputs = [x for node in later for x in node.results]
    part = Function.of(later, outputs)
    found = evaluate(part, {x: values[x] for x in part.inputs})
    assert [found[x] for x in outputs] == [values[x] for x in outputs]
    assert part.types.items() <= function.types.items()


@settings(derandomize=True, max_examples=60)
@given(functions())
def test_an_inlined_function_is_equal_and_computes_the_same(function):
    recording = Recording([], {}, {})
    recording.append(DIVMOD, [recording.append(INPUT, [])])
    moved = recording.inline(function, {})
    copy = recording.function(moved[x] for x in function.outputs)
    assert copy == function and hash(copy) == hash(function)
    values = evaluate(function, arguments(function))
    found = evaluate(copy, {moved[x]: value for x, value in arguments(function).items()})
    assert [found[x] for x in copy.outputs] == [values[x] for x in function.outputs]


def sum_of(first, second, number=1):
    recording = Recording([], {}, {})
    inputs = [recording.append(INPUT, []) for _ in range(3)]
    total = recording.append(ADD, [inputs[first], inputs[second]], [number])
    return Function.of(recording.nodes(), [total], inputs=inputs)


def test_wiring_and_built_in_numbers_tell_functions_apart():
    others = [sum_of(1, 0), sum_of(0, 2), sum_of(0, 1, 2), sum_of(0, 1, 1.0)]
    assert len({sum_of(0, 1), sum_of(0, 1), *others}) == 5


def test_a_slice_keeps_its_effects_and_the_inputs_that_it_names():
    function = sum_of(0, 1)
    assert function.slice([]).nodes == ()
    assert function.slice([], effects=[3]).inputs == (0, 1)
    assert function.slice([3], inputs=[2, 1]).inputs == (2, 1, 0)


def test_passed_numbers_leave_the_structure_and_labels_stay():
    (first, ones), (second, twos) = (sum_of(0, 1, x).with_numbers_passed() for x in (1, 2))
    assert first == second and (ones, twos) == ([1], [2])

    def drawing(label):
        recording = Recording([], {}, {})
        return recording.function([recording.append(DRAW, [], [0.5, 0, label])])

    (first, numbers), (second, _) = (drawing(x).with_numbers_passed(4) for x in (1, 2))
    assert first != second and numbers == [0.5] and first.nodes[0].numbers[0].slot == 4
