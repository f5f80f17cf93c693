import lazytpu.integrations.keras

# isort: split
import gc
import runpy
import weakref

import keras
import numpy as np
import pytest
import torch
from keras import layers

import lazytpu
from lazytpu import LazyTPUTensor
from tests.forked import output_of
from tests.support import DEVICE, assert_same

IS_OLDEST = keras.__version__.startswith("3.14.")
INTERPOLATIONS = ["nearest", "bilinear", "bicubic"]
if not IS_OLDEST:  # which has neither on the CPU
    INTERPOLATIONS += ["lanczos3", "lanczos5"]


def data(*shape):
    x = np.random.default_rng(0).normal(size=(32, *shape)).astype("float32")
    return x, x.reshape(32, -1)[:, :3].argmax(1)


def convolutional():
    stack = [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    stack += [layers.MaxPooling2D(), layers.UpSampling2D(), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((4, 4, 2)), *stack])


def sequential():
    inputs = keras.Input((3, 4))
    x = layers.LSTM(4, return_sequences=True)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def dense(*middle, dtype=None):
    stack = [layers.Dense(8, "tanh", dtype=dtype), *middle, layers.Dense(3, dtype=dtype)]
    return keras.Sequential([keras.Input((4,)), *stack])


def compiled(build, optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model, loss = build(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


class Counts(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(lazytpu.metrics())

    def per_step(self):
        """Compiles since the second step, then executions and reads per step."""
        start, end = self.seen[-3], self.seen[-1]
        steps = [(getattr(end, n) - getattr(start, n)) / 2 for n in ("executions", "host_reads")]
        return end.compiles - self.seen[2].compiles, *steps


def fit(model, epochs=1, verbose=0):
    counts, (x, y) = Counts(), data(*model.input_shape[1:])
    history = model.fit(x, y, 8, epochs, verbose, [counts], shuffle=False)
    return history.history["loss"], counts


@pytest.mark.parametrize(
    "build, optimizer, dtype, tolerance",
    [
        (convolutional, "sgd", torch.float32, 1e-4),
        (sequential, "sgd", torch.float32, 1e-4),
        (lambda: dense(dtype="mixed_bfloat16"), "adam", torch.bfloat16, 2e-2),
    ],
    ids=["convolutional", "sequential", "mixed_bfloat16"],
)
def test_fit_evaluate_predict_match_cpu(build, optimizer, dtype, tolerance):
    def run():
        model = compiled(build, optimizer)
        (losses, counts), (x, y) = fit(model), data(*model.input_shape[1:])
        score, predicted = model.evaluate(x, y, 8, 0)[0], model.predict(x, 8, 0).astype("float32")
        return model, model(x), counts, [*losses, score, *predicted.flat]

    model, output, counts, results = run()
    assert all(isinstance(w.value, LazyTPUTensor) and w.dtype == "float32" for w in model.weights)
    assert (type(output), output.dtype) == (LazyTPUTensor, dtype)
    assert counts.per_step() == (0, 1, 0) and lazytpu.metrics().fallbacks == {}
    with keras.device("cpu"):
        _, output, _, expected = run()
    assert output.is_cpu
    np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)


def test_keras_own_branches_and_counts_need_no_read():
    def run():
        keras.utils.set_random_seed(0)
        model = dense(layers.SpectralNormalization(layers.Dense(4)))
        rate = keras.optimizers.schedules.CosineDecay(0.01, 4, warmup_target=0.1, warmup_steps=2)
        metric = keras.metrics.AUC(from_logits=True)
        model.compile(keras.optimizers.Nadam(rate), "hinge", metrics=[metric])
        counts, (x, y) = Counts(), data(4)
        history = model.fit(x, np.eye(3, dtype="float32")[y], 4, 1, 0, [counts]).history
        return counts, [*np.ravel(list(history.values())), *model.get_weights()[0].flat]

    counts, results = run()
    assert counts.per_step() == (0, 1, 0) and lazytpu.metrics().fallbacks == {}
    with keras.device("cpu"):
        np.testing.assert_allclose(results, run()[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name, options", [("SGD", dict(momentum=0.9, nesterov=True)), ("Adadelta", {})]
)
def test_optimizers_need_no_read(name, options):
    def run():
        model = compiled(dense, getattr(keras.optimizers, name)(0.5, **options))
        return fit(model)[1], model.get_weights()[0]

    counts, weights = run()
    assert counts.per_step() == (0, 1, 0)
    with keras.device("cpu"):
        np.testing.assert_allclose(weights, run()[1], rtol=1e-5, atol=1e-6)


def test_a_layers_tensors_do_not_wait_for_the_garbage_collector():
    model, x = dense(), torch.ones(2, 4, device=DEVICE)
    held = weakref.ref(x)
    gc.disable()
    try:
        with torch.no_grad():
            keras.tree.map_structure(model, [x, {"x": x}])
        del x
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("segments", [3, None])
def test_segment_sum_drops_ids_out_of_range(segments):
    values, ids = torch.arange(12).view(6, 2), torch.tensor([2, -1, 0, 3, 2, 7])
    actual = keras.ops.segment_sum(values.to(DEVICE), ids.to(DEVICE), segments)
    with keras.device("cpu"):
        assert_same(actual, keras.ops.segment_sum(values, ids, segments))


def test_a_users_cond_runs_one_branch():
    pred = torch.ones((), device=DEVICE) > 0
    assert keras.ops.cond(pred, lambda: "taken", lambda: pytest.fail("not to be taken")) == "taken"


def test_random_layers_need_no_read_and_the_progress_bar_one():
    model = compiled(
        lambda: dense(layers.Dropout(0.2), layers.Dropout(0.2, seed=1)), jit_compile=True
    )
    losses, counts = fit(model, verbose=1)
    assert counts.per_step() == (0, 1, 1) and lazytpu.metrics().fallbacks == {}
    assert np.isfinite(losses).all()


def test_seed_state_advances_and_can_be_restored():
    dropout, x = layers.Dropout(0.5, seed=7), torch.ones(64, device=DEVICE)
    first, second = (dropout(x, training=True).tolist() for _ in range(2))
    assert first != second and set(first) == {0, 2}
    assert dropout.seed_generator.state.numpy().tolist() == [7, 2]
    dropout.seed_generator.state.assign([7, 0])
    assert dropout(x, training=True).tolist() == first


def test_upsampling_in_each_mode():
    def run(device):
        x = torch.from_numpy(data(3, 3, 2)[0][:2]).to(device).requires_grad_()
        with keras.device(device):
            ys = [layers.UpSampling2D((2, 3), interpolation=mode)(x) for mode in INTERPOLATIONS]
        assert all(y.device.type == device for y in ys)
        return ys + [torch.autograd.grad(y.square().sum(), x)[0] for y in ys]

    torch.testing.assert_close(run(DEVICE), run("cpu"), check_device=False, rtol=1e-4, atol=1e-4)
    assert lazytpu.metrics().fallbacks == {}


def test_bad_index_in_the_last_step_is_raised():
    stack = [layers.Embedding(4, 3), layers.Flatten()]
    model = compiled(lambda: keras.Sequential([keras.Input((1,), dtype="int32"), *stack]))
    with pytest.raises(IndexError):
        model.fit(np.array([[9]]), np.array([0]), verbose=0)


def test_saved_model_loads_here_and_without_lazytpu(tmp_path):
    model, file, x = compiled(dense, "adam"), tmp_path / "model.keras", np.ones((1, 4), "float32")
    fit(model)
    model.save(file)
    code = """
        import sys, keras, numpy
        model = keras.saving.load_model(sys.argv[1])
        assert "lazytpu" not in sys.modules
        print(*model.predict(numpy.ones((1, 4)), verbose=0).flat)
    """
    elsewhere = np.array(output_of(code, file).split(), "float32")
    np.testing.assert_allclose(elsewhere, model.predict(x, verbose=0)[0], rtol=1e-5, atol=1e-6)
    loaded = keras.saving.load_model(file)
    assert all(isinstance(weight.value, LazyTPUTensor) for weight in loaded.weights)
    assert fit(loaded)[0] == fit(model)[0]


def test_wrong_order_is_refused():
    with pytest.raises(ImportError, match="before `import keras`"):
        runpy.run_path(lazytpu.integrations.keras.__file__)


def test_jit_compile_replays_the_step():
    def run(jit_compile):
        rate = keras.optimizers.schedules.CosineDecay(0.05, 20)
        middle = [lambda: layers.Dropout(0.2, seed=1), layers.BatchNormalization]
        optimizer = keras.optimizers.Adam(rate)
        model = compiled(lambda: dense(*(x() for x in middle)), optimizer, jit_compile=jit_compile)
        losses, (x, y) = fit(model, epochs=4)[0], data(4)
        trained = lazytpu.metrics().replays
        others = model.evaluate(x, y, 4, verbose=0), model.predict(x, 4, verbose=0).tolist()
        return trained, (losses, others)

    (trained, seen), (_, expected) = run(True), run(False)
    assert_same(seen, expected, rtol=1e-5, atol=1e-6)
    if not IS_OLDEST:  # whose steps make NumPy arrays of their constants
        assert trained >= 11 and lazytpu.metrics().replays >= trained + 8, lazytpu.explain()
