"""A TPU VM often has PyTorch/XLA, and accelerate and transformers prefer it."""

import os

import pytest

from tests.forked import output_of

#: It has each module and function that is asked for, and fails if one is called.
FAKE = """
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

class Anything(ModuleType):
    __path__, __version__ = [], "2.9.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return object if name[0].isupper() else Anything(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise AssertionError(f"{self.__name__} was called")

class Finder:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self) if name.startswith("torch_xla.") else None

    def create_module(self, spec):
        return Anything(spec.name)

    def exec_module(self, module):
        pass

sys.meta_path.insert(0, Finder())
sys.modules[__name__].__class__ = Anything
"""
CODE = """
    import sys, torch
    if sys.argv[2] == "before":
        import accelerate
        from transformers import trainer, utils
        assert accelerate.utils.is_torch_xla_available() and utils.is_torch_xla_available()
    import lazytpu.integrations.transformers
    import accelerate, transformers
    assert accelerate.Accelerator().device.type == "lazytpu"

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    args = transformers.TrainingArguments(
        sys.argv[1], max_steps=1, report_to="none", disable_tqdm=True
    )
    trainer = transformers.Trainer(Model(2, 1), args, train_dataset=[{"x": torch.ones(2)}])
    trainer.train()
    print(trainer.model.weight.device.type, "torch_xla" in sys.modules)
"""


@pytest.mark.parametrize("frameworks_load", ["before", "after"])
def test_trainer_stays_on_the_device(frameworks_load, tmp_path):
    (tmp_path / "torch_xla").mkdir()
    (tmp_path / "torch_xla/__init__.py").write_text(FAKE)
    (tmp_path / "torch_xla-2.9.0.dist-info").mkdir()
    (tmp_path / "torch_xla-2.9.0.dist-info/METADATA").write_text(
        "Name: torch_xla\nVersion: 2.9.0\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    output = output_of(CODE, tmp_path, frameworks_load, PYTHONPATH=path, USE_TORCH_XLA=None)
    assert output.endswith(f"lazytpu {frameworks_load == 'before'}\n")
