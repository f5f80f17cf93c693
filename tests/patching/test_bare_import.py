"""What `import lazytpu` alone changes, found by comparing the process before and after."""

import re

from tests.support import output_of

COMPARE = """
    import copyreg, importlib, os, signal, sys, types, warnings
    from multiprocessing import reduction
    import safetensors.torch, torch, torch._dynamo, torch.distributed.checkpoint

    # Whatever lazytpu imports must be there to be compared. A child finds out what that is.
    reader, writer = os.pipe()
    if os.fork() == 0:
        import lazytpu
        with os.fdopen(writer, "w") as pipe:
            print(*(name for name in sys.modules if "lazytpu" not in name), file=pipe)
        os._exit(0)
    os.close(writer)
    for name in os.fdopen(reader).read().split():
        sys.modules.get(name) or importlib.import_module(name)

    modules = {name: x for name, x in sys.modules.items() if name != "__main__"}
    classes, waiting = {}, [object]
    while waiting:
        if id(cls := waiting.pop()) not in classes:
            classes[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    owners = [*modules.items()]
    owners += [(f"{x.__module__}.{x.__qualname__}", x) for x in classes.values()]
    other_keys = "CPU CUDA Meta Autograd AutogradCPU AutocastCPU BackendSelect".split()

    def state():
        found = {(path, id(owner), name): x for path, owner in owners
                 for name, x in vars(owner).items() if callable(x) or hasattr(type(x), "__get__")}
        tables = {
            "copyreg.dispatch_table": copyreg.dispatch_table.items(),
            "reduction": reduction.ForkingPickler._extra_reducers.items(),
            "serialization": [(x[1], x) for x in torch.serialization._package_registry],
            "sys.meta_path": [(type(x), x) for x in sys.meta_path],
        }
        for path, items in tables.items():
            found |= {(path, id(key), getattr(key, "__name__", "")): x for key, x in items}
        return found

    def settings():
        kernels = map(torch._C._dispatch_get_registrations_for_dispatch_key, other_keys)
        aten = [sorted(x for x in names if x.startswith("aten::")) for names in kernels]
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        generator = torch.get_rng_state().tolist()
        return dict(os.environ), aten, handlers, generator, [*warnings.filters]

    before, earlier = state(), settings()
    import lazytpu
    after = state()
    assert settings() == earlier
    for key in before | after:
        if before.get(key) is not after.get(key):
            print(f"{key[0]}.{key[2]}")
"""
CHANGED = """
    torch.Generator
    torch._C._accelerator_getAccelerator
    torch.amp.autocast_mode.autocast.__enter__
    torch.amp.autocast_mode.autocast.__init__
    torch.distributed.distributed_c10d.BackendConfig.__init__
    torch.jit._script.ScriptModule._apply
    torch.jit.load
    torch.storage.UntypedStorage.__new__
    safetensors.safe_open
    safetensors.torch.safe_open

    copyreg.dispatch_table.Generator
    copyreg.dispatch_table.StandsIn
    reduction.UntypedStorage
    serialization._tag
    sys.meta_path.Finder
"""
#: What PyTorch itself changes when any outside device is named. It differs between releases.
BY_PYTORCH = re.compile(r".*\.(is_)?lazytpu|torch\._C\.\w+\.(DeviceType|ProfilerActivity)\.\w+")


def test_the_exact_list():
    changed = {name for name in output_of(COMPARE).split() if not BY_PYTORCH.fullmatch(name)}
    assert changed == set(CHANGED.split())
