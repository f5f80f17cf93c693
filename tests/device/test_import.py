"""`import lazytpu` alone changes nothing for code that stays on the CPU."""

import pytest
import torch

from lazytpu import requirements
from tests.support import output_of

CPU_CODE = """
    import copy, io, os, pickle, sys, tempfile, torch, zipfile
    from safetensors import safe_open

    def answers():
        x = torch.ones(3, requires_grad=True)
        x.square().sum().backward()
        x.register_hook(lambda _: 1 / 0)
        try:
            x.sum().backward()
        except ZeroDivisionError:
            yield "raised"
        yield x.grad.tolist(), copy.deepcopy(x).tolist()
        if (child := os.fork()) == 0:
            try:
                torch.ones(1, requires_grad=True).sum().backward()
                os._exit(0)
            finally:
                os._exit(1)
        yield os.waitpid(child, 0)[1]
        yield torch.accelerator.is_available(), torch.accelerator.current_accelerator()
        yield torch.get_device_module().__name__, torch.accelerator.device_count()
        yield [b.tolist() for b in torch.utils.data.DataLoader([1, 2], pin_memory=True)]
        generator = pickle.loads(pickle.dumps(torch.Generator().manual_seed(1)))
        yield type(generator), isinstance(torch.default_generator, torch.Generator)
        torch.manual_seed(0)
        yield torch.rand(2, generator=generator).tolist(), torch.rand(2).tolist()
        torch.save(torch.arange(2), file := io.BytesIO())
        yield torch.load(io.BytesIO(file.getvalue())), torch.UntypedStorage([1, 2]).tolist()
        Seeded = type("Seeded", (torch.Generator,), {})
        for saved in (generator, Seeded().manual_seed(2), torch.nn.Linear(1, 1)):
            torch.save(saved, file := io.BytesIO())
            yield zipfile.ZipFile(file).read("archive/data.pkl")
        torch.save(generator, file := io.BytesIO())
        with torch.serialization.safe_globals([torch.Generator]):
            yield torch.load(io.BytesIO(file.getvalue())).initial_seed()
        yield torch.Generator, type(generator) == torch.Generator, type(copy.copy(generator))
        yield sys.modules["safetensors"].safe_open == safe_open
        for named in (torch.Generator, torch.jit.load, torch.fft.fftfreq, torch.Tensor.pin_memory):
            yield b"lazytpu" in (data := pickle.dumps(named)), pickle.loads(data) == named

    if sys.argv[1] == "with":
        import lazytpu
    print(*answers())
"""


def test_cpu_answers_are_the_same():
    assert output_of(CPU_CODE, "with") == output_of(CPU_CODE, "without")


def test_libraries_stay_on_the_cpu(tmp_path):
    code = """
        import os, sys, torch
        torch.ones(1, requires_grad=True).sum().backward()
        environment = dict(os.environ)
        import lazytpu
        assert dict(os.environ) == environment
        assert not {"jax", "jaxlib", "transformers", "keras", "lightning"} & set(sys.modules)

        def noisy(x):
            return x.sin() + torch.rand(1, generator=torch.Generator().manual_seed(0)) * 0
        x = torch.zeros(2, requires_grad=True)
        torch.compile(noisy, backend="aot_eager")(x).sum().backward()
        assert x.grad.tolist() == [1, 1]

        import transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}
        args = transformers.TrainingArguments(sys.argv[1], max_steps=2, report_to="none")
        trainer = transformers.Trainer(Model(2, 1), args, train_dataset=[{"x": torch.ones(2)}])
        trainer.train()
        assert trainer.model.weight.is_cpu or torch.cuda.is_available()
        assert not torch.lazytpu.is_available() and not torch.lazytpu.is_initialized()

        # From here on the device is used, beside the user's own JAX and a pretrained model.
        import jax
        wide = torch.ones(2, dtype=torch.float64, device="lazytpu") * 2
        assert wide.tolist() == [2, 2] and torch.accelerator.is_available()
        assert jax.numpy.ones(2).sum().dtype == "float32"
        config = transformers.GPT2Config(n_layer=1, n_embd=2, n_head=1)
        transformers.GPT2Model(config).save_pretrained(sys.argv[1])
        transformers.GPT2Model.from_pretrained(sys.argv[1]).to("lazytpu").train()
        print("done")
    """
    assert output_of(code, tmp_path).endswith("done\n")


def test_missing_hook_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    with pytest.raises(ImportError, match=r"needs torch\._C\._swap_tensor_impl"):
        requirements.check()
