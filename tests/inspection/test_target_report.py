"""The real TPU and GPU compilers' verdicts."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from benchmarks import workloads
from lazytpu.errors import CompileError, LazyTPUError, PlatformError
from lazytpu.inspection.target_report import TargetReport
from lazytpu.runtime import cross_compiler, hardware, tpu_compiler
from lazytpu.runtime.executables import RefusedError
from tests.support import DEVICE, needs_gpu_compiler, needs_libtpu, output_of

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")

GIB = 2**30


def product(size=256):
    x = torch.ones(size, size).to(DEVICE)
    return lazytpu.graph(x @ x)


@needs_libtpu
@pytest.mark.parametrize(
    ("topology", "gibibytes"),
    [
        ("v4:2x2x1", 32),
        ("v5e:2x2", 16),
        ("v5e:1x1", 16),
        ("v5p:2x2x1", 96),
        ("v6e:2x2", 32),
        ("7x:2x2x1", 96),
    ],
)
def test_each_generation(topology, gibibytes):
    report = product().compile_for(topology)
    assert report.fits and 2 * 4 * 256**2 <= report.peak_bytes < 2**24
    assert 0.95 * gibibytes * GIB < report.hbm_bytes <= gibibytes * GIB
    assert report.flops == pytest.approx(2 * 256**3, rel=0.05)
    assert 0 < report.min_step_seconds < 1e-5
    assert "lower bound" in str(report) and f"Fits {topology}" in report._repr_html_()
    assert lazytpu.metrics().executions == lazytpu.metrics().compiles == 0


@needs_libtpu
def test_a_training_step():
    model, x, y = (part.to(DEVICE) for part in workloads.build("mlp"))
    F.cross_entropy(model(x), y).backward()
    report = lazytpu.graph().compile_for("v6e:2x2")
    weights = sum(parameter.numel() for parameter in model.parameters())
    assert report.fits and report.peak_bytes > 2 * 4 * weights
    assert 4 * weights * len(x) < report.flops < 6.1 * weights * len(x)


@needs_libtpu
def test_too_large_is_a_report_and_allocates_nothing():
    script = """
        import re, torch, lazytpu
        a, b = (torch.randn(60_000, 60_000, device="lazytpu") for _ in range(2))
        report = lazytpu.graph(a @ b).compile_for("v5e:2x2")
        held = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        print(report.fits, report.peak_bytes, report.hbm_bytes, report.flops, held)
        print(report)
    """
    figures, text = output_of(script).split("\n", 1)
    fits, peak, hbm, flops, kibibytes = figures.split()
    assert fits == "False" and int(hbm) < 16 * GIB
    assert int(peak) == pytest.approx(3 * 4 * 60_000**2, rel=0.01)
    assert float(flops) == pytest.approx(2 * 60_000**3, rel=0.01)
    assert int(kibibytes) * 1024 < 2e9
    assert "Does not fit v5e:2x2" in text and "GiB of 15.7 GiB" in text


@needs_libtpu
def test_a_sharded_graph_is_reported_per_chip():
    x = lazytpu.shard(torch.ones(1024, 256).to(DEVICE), lazytpu.Mesh({"d": 4}), ["d", None])
    graph = lazytpu.graph(x @ torch.ones(256, 256).to(DEVICE))
    report = graph.compile_for("v5e:2x2")
    assert report.devices == 4 and report.flops == pytest.approx(2 * 256**3, rel=0.05)
    with pytest.raises(ValueError, match="for 4 devices, and there are 1"):
        graph.compile_for("v5e:1x1")


@pytest.mark.parametrize(
    ("dtype", "passes"), [(torch.float32, 6), (torch.float16, 3), (torch.bfloat16, 1)]
)
def test_the_time_bound_counts_each_pass(monkeypatch, dtype, passes):
    def refuse(*args, **options):
        raise RefusedError("RESOURCE_EXHAUSTED: Used 40.2G of 15.75G hbm")

    monkeypatch.setattr(cross_compiler, "compile_code", refuse)
    monkeypatch.setattr(cross_compiler, "device_kind", lambda _: "TPU v5 lite")
    monkeypatch.setattr(cross_compiler, "memory_bytes", lambda topology: GIB)
    monkeypatch.setattr(cross_compiler, "devices", lambda topology: [None])

    def square():
        x = torch.empty(60_000, 60_000, dtype=dtype, device=DEVICE)
        return x @ x

    with lazytpu.preflight("v5e:1x1") as whole:
        held = square()
        report = lazytpu.graph(held).compile_for("v5e:1x1")
    for each in (report, *whole.steps):
        assert each.flops == pytest.approx(2 * 60_000**3, rel=0.01)
        assert each.min_step_seconds == pytest.approx(passes * each.flops / 197e12, rel=0.01)
        assert ("set_float32_matmul_precision" in str(each)) == (passes == 6)
        with pytest.raises(LazyTPUError, match="not compiled"):
            each.hlo()


def test_another_refusal_is_an_error_and_no_verdict_on_size():
    refusal = RefusedError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.")
    with pytest.raises(CompileError, match="memory space vmem"):
        TargetReport.of_refusal(refusal, "", "v5e:2x2")


@pytest.mark.parametrize(
    "topology",
    [
        *("", "v5e", "v9:2x2", "v5e:0x2", "v5e:9999x9999", "v5e:4"),
        *("h100:", "h100:0", "h100:2x2", "h100:99999", "h200"),
        pytest.param("v5e:3x3", marks=needs_libtpu),
    ],
)
def test_an_unknown_topology_lists_the_known(topology):
    with pytest.raises(
        ValueError, match=r"v4:2x2x1, v5e:2x2, v5p:2x2x1, v6e:2x2, tpu7x:2x2x1.*h100:8"
    ):
        product(2).compile_for(topology)


def test_a_missing_libtpu_says_what_to_install(monkeypatch):
    monkeypatch.setattr(tpu_compiler, "installed", lambda: False)
    with pytest.raises(PlatformError, match=r"pip install 'jax\[tpu\]'"):
        product(2).compile_for("v6e:8x8")


def test_a_missing_cuda_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr(hardware, "cuda_plugins", list)
    graph = product(2)
    with pytest.raises(PlatformError, match=r"`cuda` extra.*pip install 'jax\[cuda13\]'"):
        graph.compile_for("a100:3")
    with pytest.raises(PlatformError, match="`cuda` extra"), lazytpu.preflight("a100:3"):
        pass
    assert torch.ones(2, device=DEVICE).sum().item() == 2


@needs_gpu_compiler
@pytest.mark.parametrize("topology", ["h100", "H100:12", "a100"])
def test_each_gpu(topology):
    x = torch.ones(1024, 1024).to(DEVICE)
    report = lazytpu.graph(x.sin() + x).compile_for(topology)
    assert report.fits and 79 * GIB < report.hbm_bytes < 80 * GIB
    assert report.moved_bytes == pytest.approx(2 * x.nbytes, rel=0.01) and report.kernels <= 2
    assert "kind=kLoop" in report.hlo() and "moving 8.00 MiB" in str(report)
    assert lazytpu.metrics().executions == lazytpu.metrics().compiles == 0


@needs_gpu_compiler
def test_a_gpu_says_what_does_not_fit():
    a, b = (torch.randn(100_000, 100_000, device=DEVICE) for _ in range(2))
    report = lazytpu.graph(a @ b).compile_for("h100")
    del a, b
    assert not report.fits and report.peak_bytes >= 3 * 4 * 100_000**2
    assert report.flops == pytest.approx(2 * 100_000**3, rel=0.01)
    assert report.min_step_seconds == pytest.approx(report.flops / 67e12, rel=0.05)


@needs_gpu_compiler
def test_the_gpu_compiler_starts_after_jax_has_given_up_its_plugin():
    script = """
        import jax, torch, lazytpu
        jax.numpy.ones(2).block_until_ready()
        with lazytpu.preflight("h100:8") as report:
            x = lazytpu.shard(torch.ones(64, device="lazytpu"), lazytpu.Mesh({"d": -1}), ["d"])
            total = x.sum()
        print(report.collectives, "all-reduce" in report.steps[-1].hlo())
    """
    assert output_of(script, JAX_PLATFORMS=None, XLA_FLAGS=None) == "{'all-reduce': 1} True\n"
