import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lazytpu
import lazytpu.integrations.transformers
from lazytpu import LazyTPUTensor
from tests.forked import output_of
from tests.support import DEVICE, assert_same

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "plot"]


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    rates = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return kind(transformers.BertConfig(vocab_size=len(WORDS), **sizes, **rates))


class BagOfWords(nn.Module):
    """For tests of `Trainer` itself. It compiles far sooner than BERT."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.dropout, self.classifier = nn.Dropout(dropout), nn.Linear(6, 2)

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.classifier(self.dropout(input_ids / 10)), labels)}


def samples(count=32):
    tokens = torch.randint(5, len(WORDS), (count, 6), generator=torch.Generator().manual_seed(0))
    masks = [(torch.arange(6) < 4 + i % 3).long() for i in range(count)]
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": ids[0] % 2}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


class Counts(transformers.TrainerCallback):
    def __init__(self):
        self.training, self.evaluating = [], []

    def on_step_begin(self, *_, **__):
        self.training.append(lazytpu.metrics())

    def on_prediction_step(self, *_, **__):
        self.evaluating.append(lazytpu.metrics())


def growth(start, end):
    return [getattr(end, n) - getattr(start, n) for n in ("compiles", "executions", "host_reads")]


def trainer(model, folder, kind=transformers.Trainer, callbacks=None, **options):
    defaults = dict(max_steps=8, learning_rate=0.01, logging_steps=4, save_strategy="no")
    quiet = dict(per_device_train_batch_size=4, report_to="none", disable_tqdm=True)
    args = transformers.TrainingArguments(folder, **(defaults | quiet | options))
    return kind(model, args, train_dataset=samples(), eval_dataset=samples(), callbacks=callbacks)


def logged(runner):
    return [entry["loss"] for entry in runner.state.log_history if "loss" in entry]


def test_trainer_matches_cpu(tmp_path):
    def run(use_cpu):
        model, counts, kinds = bert(), Counts(), set()
        model.classifier.register_forward_hook(lambda _, __, y: kinds.add((type(y), y.dtype)))
        runner = trainer(model, tmp_path, callbacks=[counts], bf16=True, use_cpu=use_cpu)
        runner.train()
        predicted = runner.predict(samples(44))
        scores = [*logged(runner), predicted.metrics["test_loss"]]
        return model, counts, kinds, [scores, torch.from_numpy(predicted.predictions)]

    model, counts, kinds, results = run(use_cpu=False)
    assert {(type(p), p.dtype) for p in model.parameters()} == {(LazyTPUTensor, torch.float32)}
    assert kinds == {(LazyTPUTensor, torch.bfloat16)}
    assert growth(counts.training[4], counts.training[7]) == [0, 3, 0]
    assert growth(counts.evaluating[1], counts.evaluating[4]) == [0, 3, 0]
    assert lazytpu.metrics().fallbacks == {}
    on_cpu, _, _, expected = run(use_cpu=True)
    assert on_cpu.device.type == "cpu"
    assert_same(results, expected, rtol=2e-2, atol=2e-2)


def test_bad_loss_is_logged_as_on_cpu(tmp_path):
    class Unlucky(transformers.Trainer):
        def training_step(self, *args):
            spoilers = {2: torch.nan, 4: torch.inf, 6: torch.nan, 7: -torch.inf}
            return super().training_step(*args) + spoilers.get(self.state.global_step, 0.0)

    def run(use_cpu):
        runner = trainer(BagOfWords(), tmp_path, Unlucky, use_cpu=use_cpu)
        runner.train()
        return logged(runner)

    assert run(use_cpu=False) == pytest.approx(run(use_cpu=True), rel=1e-4)


def test_resumes_with_dropout_and_opens_without_lazytpu(tmp_path):
    options = dict(save_strategy="steps", save_steps=4, gradient_accumulation_steps=2, max_steps=6)
    whole, resumed = (trainer(BagOfWords(dropout=0.3), tmp_path, **options) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    code = """
        import glob, sys, torch, safetensors.torch
        for file in glob.glob(sys.argv[1] + "/*.pt"):
            torch.load(file, weights_only=True)
        torch.load(sys.argv[1] + "/training_args.bin", weights_only=False)
        weights = safetensors.torch.load_file(sys.argv[1] + "/model.safetensors")
        print(weights["classifier.bias"][0].item(), "lazytpu" in sys.modules)
    """
    expected = [str(resumed.model.classifier.bias[0].item()), "False"]
    assert output_of(code, tmp_path / "checkpoint-6").split() == expected


def test_pretrained_round_trip(tmp_path):
    host = bert(transformers.BertForMaskedLM)
    host.save_pretrained(tmp_path / "first")
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "first", device_map=DEVICE)
    assert all(isinstance(t, LazyTPUTensor) for t in (*model.parameters(), *model.buffers()))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path / "second")
    type(host).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "by_cpu")
    files = [tmp_path / name / "model.safetensors" for name in ("by_cpu", "second")]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(
    "options, device",
    [
        ({}, DEVICE),
        ({"device": DEVICE}, DEVICE),
        ({"device": 0}, DEVICE),
        ({"device_map": "auto"}, DEVICE),
        ({"device": -1}, "cpu"),
        ({"device_map": "cpu"}, "cpu"),
    ],
    ids=str,
)
def test_pipeline_is_on_the_device_unless_told_otherwise(options, device, tmp_path):
    bert(transformers.BertForMaskedLM).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    fill, on_cpu = (
        transformers.pipeline("fill-mask", str(tmp_path), **each)
        for each in (options, {"device": "cpu"})
    )
    assert (fill.model.device.type, on_cpu.model.device.type) == (device, "cpu")
    assert_same(fill("a [MASK] film"), on_cpu("a [MASK] film"), rtol=1e-4, atol=1e-6)
    assert lazytpu.metrics().fallbacks == {}


@pytest.mark.parametrize("kind", ["Bert", "GPT2", "Llama"])
def test_models_do_not_read_their_masks(kind):
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(WORDS), pad_token_id=0, **sizes)
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.tensor([[5, 6, 7, 8]])
    masks = [torch.ones_like(ids), (ids < 8).long()]
    expected = [model(ids, attention_mask=mask)[0] for mask in masks]
    model.to(DEVICE)
    actual = [model(ids.to(DEVICE), attention_mask=mask.to(DEVICE))[0] for mask in masks]
    assert lazytpu.metrics().host_reads == 0
    assert_same(actual, expected)


def test_accelerator_matches_cpu(tmp_path):
    def run(cpu):
        reset_accelerate()
        accelerator = Accelerator(cpu=cpu, mixed_precision="bf16", gradient_accumulation_steps=2)
        torch.manual_seed(0)
        net, kinds, losses, counts = nn.Sequential(nn.Linear(4, 3)), set(), [], []
        net[0].register_forward_hook(lambda _, __, y: kinds.add((type(y), y.dtype)))
        loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randint(3, (48,))), 4)
        model, optimizer, loader = accelerator.prepare(
            net, torch.optim.SGD(net.parameters()), loader
        )
        for x, y in loader:
            counts.append(lazytpu.metrics())
            with accelerator.accumulate(model):
                losses.append(F.cross_entropy(model(x), y))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
        accelerator.load_state(accelerator.save_state(tmp_path))
        return kinds, counts, [losses, net[0].weight]

    kinds, counts, results = run(cpu=False)
    assert kinds == {(LazyTPUTensor, torch.bfloat16)} and lazytpu.metrics().fallbacks == {}
    assert growth(counts[5], counts[11]) == [0, 6, 0]
    assert_same(results, run(cpu=True)[2], rtol=2e-2, atol=2e-2)


def test_explain_advises_the_trainers_own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYTPU_PADDING", "off")
    runner = trainer(bert(), tmp_path, max_steps=4, logging_steps=1)
    runner.train_dataset = samples(7)
    runner.train()
    advised = [finding for finding in lazytpu.explain().findings if finding.advice]
    assert {finding.code for finding in advised} == {"runner.train()"}
    advice = {finding.kind: finding.advice for finding in advised}
    assert "dataloader_drop_last" in advice["recompile"] and "logging_steps" in advice["host read"]


def test_a_prepared_optimizer_ends_the_step():
    model = nn.Linear(2, 2, device=DEVICE)
    optimizer = Accelerator().prepare(torch.optim.SGD(model.parameters()))
    for count in (1, 2):
        model(torch.ones(2, device=DEVICE)).sum().backward()
        optimizer.step()
        assert lazytpu.metrics().executions == count


def test_a_step_has_ended_when_callbacks_see_it(tmp_path):
    executions = []

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            executions.append(lazytpu.metrics().executions)

        on_step_end = on_step_begin

    trainer(BagOfWords(), tmp_path, callbacks=[Watcher()], max_steps=2).train()
    assert executions[3] == executions[2] + 1


def test_torch_compile_replays_the_step(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # which the arguments set, for good

    def run(**options):
        reset_accelerate()
        model = BagOfWords(dropout=0.2)
        runner = trainer(model, tmp_path, max_steps=16, gradient_accumulation_steps=2, **options)
        runner.train()
        return logged(runner), model.state_dict()

    assert_same(run(), run(torch_compile=True))
    assert lazytpu.metrics().replays >= 22, lazytpu.explain()
