import pickle
import random
import time
from importlib.metadata import version

import jax
import numpy as np
import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import lazytpu
from lazytpu.errors import LazyTPUError
from tests import forked
from tests.support import DEVICE, assert_same, output_of

SERVER = """
    import pathlib, pickle, sys
    sys.modules["torch"] = sys.modules["lazytpu"] = None
    import jax, numpy

    for path in pathlib.Path(sys.argv[1]).glob("*.jax"):
        args, kwargs = pickle.loads(path.with_suffix(".in").read_bytes())
        out = jax.export.deserialize(bytearray(path.read_bytes())).call(*args, **kwargs)
        path.with_suffix(".out").write_bytes(pickle.dumps(jax.tree.map(numpy.array, out)))
"""


NOISE = np.random.default_rng(0)


def streams():
    states = (
        torch.get_rng_state().tolist(),
        torch.get_device_module(DEVICE).get_rng_state().tolist(),
    )
    return states, random.getstate(), repr(np.random.get_state()), NOISE.bit_generator.state


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU())
        self.gain = torch.full((1,), 0.5)

    def forward(self, x):
        return (x + self.branch(x) * self.gain).relu_()


def resnet():
    stem = nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)
    model = nn.Sequential(*stem, Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model(torch.randn(4, 3, 8, 8))  # for statistics that are not the first ones
    return model.eval()


def cnn():
    model, images = resnet(), torch.randn(2, 3, 8, 8)
    return model, torch.zeros_like(images), {}, ([images], {}), model(images)


def gpt():
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 6))
    masks = {"attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    expected, zeros = {"logits": model(ids, **masks).logits}, torch.zeros_like(ids).to(DEVICE)
    return model.to(DEVICE), (zeros,), {"attention_mask": zeros}, ([ids], masks), expected


def function():
    """With nesting, a number, an unused argument, a write to another, a loop and a call of JAX."""
    layers, (x, y) = nn.ModuleList(nn.Linear(2, 2) for _ in range(3)), torch.randn(2, 2)
    out = layers[2](layers[1](layers[0](x - y)))
    layers.to(DEVICE)

    def forward(pair, gain, unused):
        out = lazytpu.scan_layers(layers, pair["x"].sub_(pair["a"]))
        lazytpu.mark_step()
        return {"z": lazytpu.call_jax(jax.numpy.sin, out) * gain, "b": [out.argmax()]}

    pair, expected = {"x": x, "a": y}, {"b": [out.argmax()], "z": out.sin() * 3}
    return forward, (pair, 3, y), {}, ([pair, y], {}), expected


def test_the_files_run_where_torch_cannot_be_imported(tmp_path):
    expected = {}
    for case in (cnn, gpt, function):
        path = tmp_path / f"{case.__name__}.jax"
        module, args, kwargs, inputs, expected[path] = case()
        lazytpu.export(module, args, path, kwargs=kwargs)
        path.with_suffix(".in").write_bytes(pickle.dumps(jax.tree.map(torch.Tensor.numpy, inputs)))
    output_of(SERVER, tmp_path, JAX_PLATFORMS="cpu")
    for path in expected:
        arrays = pickle.loads(path.with_suffix(".out").read_bytes())
        assert_same(jax.tree.map(torch.from_numpy, arrays), expected[path], rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x * x.sum().item(), "cannot be read"),
        (lambda x: x[x > 0], "cannot be read"),
        (lambda x: torch.linalg.eigvals(x), "cannot be read"),
        (lambda x: nn.functional.dropout(x), "draws random"),
        (lambda x: x + torch.randn(2).to(x.device), "draws random.*CPU"),
        (lambda x: -x if torch.rand(()) < 1e-9 else x, "draws random.*CPU"),
        (lambda x: -x if random.random() < 1e-9 else x, "draws random.*Python"),
        (lambda x: x * np.random.rand(), "draws random.*NumPy"),
        (lambda x: x * NOISE.normal(), "draws random.*NOISE"),
        (lambda x: x * np.random.default_rng().normal(), "something else"),
        (lambda x: x * time.perf_counter_ns(), "something else"),
        (lambda x: x[x[0].long()] > 0, ""),
    ],
)
def test_an_error_names_its_line_and_keeps_the_old_file_and_the_streams(forward, message, tmp_path):
    (path := tmp_path / "file").write_text("old")
    line, before = forward.__code__.co_firstlineno, streams()
    with pytest.raises(LazyTPUError, match=f"{message}.*test_exporting.py:{line} "):
        lazytpu.export(forward, (torch.eye(2),), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert streams() == before


def exported(module, args, folder):
    lazytpu.export(module, args, folder / "file")
    return jax.export.deserialize(bytearray((folder / "file").read_bytes())).call


class Stateful(nn.Module):
    calls = 0

    def __init__(self, body):
        super().__init__()
        self.body, self.cache, self.seen, self.count = body, None, [], 0
        self.register_buffer("kept", torch.ones(2))

    def forward(self, x):
        result = self.body(self, x)
        return x + self.kept if result is None else result

    def state(self):
        return (
            self.kept.tolist(),
            self.cache,
            self.seen[:],
            self.count,
            Stateful.calls,
            [*vars(self)],
        )


STATEFUL = [
    lambda m, x: setattr(m, "kept", m.kept + x),
    lambda m, x: setattr(m.kept, "data", m.kept * 2) or x + m.kept,
    lambda m, x: m.kept.copy_(torch.zeros(2)),
    lambda m, x: setattr(m, "cache", x if m.cache is None else m.cache + x) or m.cache,
    lambda m, x: setattr(m, "count", m.count + 1) or (-x if m.count > 9 else x),
    lambda m, x: setattr(Stateful, "calls", Stateful.calls + 1),
    lambda m, x: m.seen.append(x) or (-x if len(m.seen) > 9 else x),
]


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize("body", STATEFUL)
def test_state_is_refused_and_left_as_it_was(body, device, tmp_path):
    module = Stateful(body).to(device)
    before, kept = module.state(), module.kept
    with pytest.raises(LazyTPUError, match=f"test_exporting.py:{body.__code__.co_firstlineno} "):
        lazytpu.export(module, (torch.ones(2),), tmp_path / "file")
    assert module.state() == before and module.kept is kept


def test_a_cache_a_kept_output_and_an_unused_draw_are_no_state(tmp_path):
    def body(module, x):
        if module.cache is None:
            module.cache = torch.arange(2, device=x.device) + torch.ones(2).to(x.device)
        module.latest, _unused = x * module.cache, torch.rand(())
        return module.latest

    module = Stateful(body)
    before = module.state(), streams()
    assert exported(module, torch.ones(2), tmp_path)(np.float32([3, 4])).tolist() == [3, 8]
    assert (module.state(), streams()) == before


def test_a_bad_index_spoils_the_results(tmp_path):
    table = nn.Embedding.from_pretrained(torch.arange(3.0)[:, None]).to(DEVICE)
    call = exported(lambda i: (table(i), table(i).argmax()), torch.zeros(2).long(), tmp_path)
    assert [x.tolist() for x in call(np.int64([0, 2]))] == [[[0], [2]], 1]
    for bad in (3, -1):
        rows, best = call(np.int64([0, bad]))
        assert np.isnan(rows).all() and best.tolist() == -(2**63)


@pytest.mark.parametrize(
    "forward", [lambda x: x + 1, lambda x: x.float(), lambda x: torch.eye(7).to(x.device)[x % 7]]
)
def test_an_int64_that_is_no_index_is_not_narrowed(forward, tmp_path):
    call, large = exported(forward, torch.tensor([5]), tmp_path), torch.tensor([2**40 + 3])
    with pytest.raises(ValueError, match="expected int64"):
        call(large.numpy())
    with jax.enable_x64():
        assert call(large.numpy()).tolist() == forward(large).tolist()


def test_results_keep_64_bits(tmp_path):
    def forward(x):
        return x.long() + 2**40, x.double() + 2**-40

    results = exported(forward, torch.ones(1), tmp_path)(np.float32([2]))
    assert [x.tolist() for x in results] == [[2**40 + 2], [2 + 2**-40]]


def test_a_module_that_trains_is_refused_and_left_as_it_was(tmp_path):
    norm = nn.BatchNorm1d(2).to(DEVICE)
    with pytest.raises(LazyTPUError, match=r"changes one of its tensors.*eval\(\)"):
        lazytpu.export(norm, (torch.randn(4, 2),), tmp_path / "file")
    assert_same(norm.state_dict(), nn.BatchNorm1d(2).state_dict())


@pytest.mark.skipif(version("keras").startswith("3.14."), reason="new in Keras 3.15")
def test_files_of_torch_export_load_without_lazytpu(tmp_path):
    script = """
        import sys, torch, lazytpu.integrations.keras, keras

        class WithRamp(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) + torch.arange(2, device=x.device)

        x = torch.ones(1, 3, device="lazytpu")
        model = WithRamp(3, 2).to("lazytpu")
        torch.export.save(torch.export.export(model, (x,)), f"{sys.argv[1]}/0.pt2")
        dense = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "tanh")])
        assert dense.weights[0].value.device.type == "lazytpu"
        dense.export(f"{sys.argv[1]}/1.pt2", format="torch", verbose=False)
        print(*model(x)[0].tolist(), *dense(x)[0].tolist())
    """
    reader = """
        import sys
        sys.modules["lazytpu"] = None
        import torch
        for name in "01":
            module = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()
            print(*module(torch.ones(1, 3))[0].tolist())
    """
    outputs = (forked.output_of(code, tmp_path, KERAS_BACKEND="torch") for code in (script, reader))
    expected, actual = (torch.tensor([*map(float, text.split())]) for text in outputs)
    assert_same(actual, expected)
