"""Subclasses of Tensor and Parameter on the device, and the attributes of tensors."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data._utils.collate import collate

import lazytpu
from lazytpu import LazyTPUTensor
from lazytpu.record.tensor import instance_dict, ref_of
from tests.support import DEVICE, assert_same


class Tagged(nn.Parameter):
    def __init__(self, *_):
        self.tag = "new"


class Meters(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class SlottedParameter(nn.Parameter):
    __slots__ = ("unit",)


class Notes:
    """A mixin, which brings a `__dict__` of its own."""


class Image(Notes, torch.Tensor):
    """Hands its attributes on to each result."""

    def __new__(cls, data, spacing=1):
        return super().__new__(cls, data)

    def __init__(self, data, spacing=1):
        self.spacing = spacing

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and isinstance(args[0], Image):
            result = result if isinstance(result, cls) else result.as_subclass(cls)
            result.__dict__ = args[0].__dict__.copy()
        return result


def values(device, start=0):
    return torch.arange(start, start + 3.0).to(device)


def described(tensor):
    kinds = (nn.Parameter, nn.Buffer, Tagged, Meters, Slotted, SlottedParameter, Image)
    assert isinstance(tensor, LazyTPUTensor) == (tensor.device.type == DEVICE)
    plain = tensor.as_subclass(torch.Tensor).detach()
    return (
        [isinstance(tensor, kind) for kind in kinds],
        (tensor.requires_grad, tensor.is_leaf, dict(vars(tensor)), getattr(tensor, "unit", None)),
        (plain.cpu().clone(), plain * 2),
    )


def reloaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    assert b"lazytpu" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), tensor.device, weights_only=False)


MAKERS = {
    "tensor": lambda x: x,
    "parameter": nn.Parameter,
    "buffer": lambda x: nn.Buffer(x, persistent=False),
    "subclass": Meters,
    "subclass with __init__": lambda x: Image(x, spacing=2),
    "subclass with slots": Slotted,
    "parameter of a subclass": lambda x: nn.Parameter(Meters(x)),
    "subclass of parameter": Tagged,
    "subclass of parameter with slots": SlottedParameter,
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def same_on_both(program):
    assert_same(program(DEVICE), program("cpu"))


@each_kind
def test_dict_holds_only_what_the_user_put_there(make):
    def program(device):
        old, new, host = make(values(device)), make(values(device, 5)), values("cpu", 9)
        seen = [described(old), copy.copy(old.__getstate__()) or None]
        old.note = "old"
        new.__dict__.update(old.__dict__)
        host.__dict__.update(vars(old))
        seen += map(described, (old, new, host))
        host.__dict__ = new.__dict__ = old.__dict__
        seen += map(described, (old, new, host))
        new.shared, new.data = True, values(device, 7)
        seen += map(described, (old, new, host))
        old.__dict__.clear()
        del new.__dict__
        return [*seen, *map(described, (old, new, host))]

    same_on_both(program)


@each_kind
@pytest.mark.parametrize(
    "trip", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), reloaded]
)
def test_copies_keep_what_they_keep_on_the_cpu(make, trip):
    def program(device):
        x = make(values(device))
        x.unit = "m"
        refuses = trip is copy.deepcopy and type(x) in (Meters, Slotted, Image)  # on the CPU
        return described(x if refuses else trip(x)), described(x)

    same_on_both(program)


@each_kind
def test_data_moves_an_object_and_keeps_its_attributes(make):
    x = make(values("cpu"))
    x.unit = "m"
    kind, attributes, before = type(x), vars(x), described(x)
    for device in (DEVICE, "cpu"):
        x.data = x.as_subclass(torch.Tensor).detach().to(device)
        assert x.device.type == device and vars(x) is attributes
        assert_same(described(x), before)
    assert type(x) is kind


@each_kind
@pytest.mark.parametrize("devices", [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)])
def test_swap_tensors(make, devices):
    other = make if make in (Slotted, SlottedParameter) else nn.Parameter
    a, b = make(values(devices[0])), other(values(devices[1], 5))
    a.note, b.unit = "a", "b"
    before = copy.deepcopy([described(b), described(a)])
    torch.utils.swap_tensors(a, b)
    assert (b.device.type, a.device.type) == devices
    assert_same([described(a), described(b)], before)


@each_kind
def test_a_tensors_class_makes_another_like_it(make):
    def program(device):
        kind = type(make(values(device)))
        return [described(kind(values(where, 5))) for where in (device, "cpu")]

    same_on_both(program)


def test_a_parameters_class_takes_the_arguments_of_parameter():
    kind = type(nn.Linear(2, 2).to(DEVICE).weight)
    for device in (DEVICE, "cpu", "meta"):
        made = kind(values(device), requires_grad=False)
        assert isinstance(made, nn.Parameter) and not made.requires_grad
        assert made.device.type == device
    assert kind().shape == (0,) and not isinstance(LazyTPUTensor(values("cpu")), nn.Parameter)


@pytest.mark.parametrize("kind", [torch.Tensor, Meters, Slotted, Image])
def test_calling_a_class_gives_an_alias_with_a_history(kind):
    def program(device):
        leaf = values(device).requires_grad_()
        x = leaf * 2
        y = kind(x)
        (y * 10 + 1).sum().backward()
        x.detach().add_(1)
        return described(y), described(y * 10 + 1), described(y.cpu() + 1), leaf.grad

    same_on_both(program)


def test_a_cpu_tensor_given_a_device_tensors_class_stays_on_the_cpu():
    for make in (lambda x: x, Meters):
        assert type(values("cpu").as_subclass(type(make(values(DEVICE))))) is type(
            make(values("cpu"))
        )


def test_a_held_dict_follows_no_window_and_keeps_no_memory():
    x = values(DEVICE)
    attributes = vars(x)
    x.unsqueeze_(0).set_(values(DEVICE, 5))
    assert x.tolist() == [5, 6, 7] and attributes == {}
    storage = weakref.ref(ref_of(x)[0])
    del x
    lazytpu.mark_step()
    gc.collect()
    assert storage() is None


def test_a_look_at_the_dict_does_not_slow_later_ops():
    x = values(DEVICE)
    assert vars(x) == {}
    x + 1
    assert [*instance_dict(x).values()] == [ref_of(x)]


def test_parameter_subclass():
    model = nn.ParameterList([Tagged(torch.ones(2))]).to(DEVICE)
    for made in (model[0], Tagged(torch.ones(2, device=DEVICE)), copy.deepcopy(model[0])):
        assert isinstance(made, Tagged) and isinstance(made, LazyTPUTensor) and made.tag == "new"
        (made * 2).sum().backward()
        assert made.grad.tolist() == [2, 2]
    assert "1., 1." in repr(model[0]) and pickle.loads(pickle.dumps(model))[0].tag == "new"
    assert type(model.cpu()[0]) is Tagged


def test_tensor_subclass():
    x = torch.ones(2).as_subclass(Meters).to(DEVICE) * 2
    for made in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert isinstance(made, Meters) and isinstance(made, LazyTPUTensor)
        assert made.tolist() == [2, 2]
    assert type(x.cpu()) is Meters and type(x.as_subclass(torch.Tensor)) is LazyTPUTensor


def test_a_lazy_module_on_the_device_can_be_pickled():
    copied = pickle.loads(pickle.dumps(nn.LazyLinear(2).to(DEVICE)))
    assert copied.to(DEVICE)(values(DEVICE)).shape == (2,)


def test_a_table_by_exact_type_finds_a_subclass():
    handlers = {torch.Tensor: lambda batch, **_: "plain", Meters: lambda batch, **_: "meters"}
    assert collate([Meters(values(DEVICE))], collate_fn_map=handlers) == "meters"


@pytest.mark.parametrize("wrapper", [torch.compile, lazytpu.jit])
def test_subclasses_and_attributes_in_a_compiled_or_replayed_step(wrapper):
    def program(device):
        weight = nn.Parameter(values(device))
        weight.scale = 2

        def step(image):
            result = Image(image * weight * weight.scale, spacing=3) + vars(weight)["scale"]
            result.sum().backward()
            return result.detach()

        run = step if device == "cpu" else wrapper(step)
        seen = []
        for turn in range(6):
            weight.scale = 2 + turn // 4
            seen.append(described(run(Image(values(device, turn)))))
        return seen, weight.grad

    same_on_both(program)


@each_kind
def test_printing(make):
    assert "[0., 1., 2.]" in repr(make(values(DEVICE)))
