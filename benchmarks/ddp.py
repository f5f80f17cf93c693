"""Times a step of DDP on two processes against `data_parallel` on two devices of one.

python -m benchmarks.ddp [--workload gpt] [--rounds 7] [--fsdp] [--jit]

Both train on the same batch, from cold caches. They take turns, and the best round counts.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

STEPS_PER_ROUND, WARM_UP_STEPS = 5, 6
#: The most that the ratio may be, by whether the step is under `jit` and whether it is sharded.
TARGETS = {(False, False): 1.25, (True, False): 1.05, (True, True): 1.15}


def on_a_mesh(model, batch, is_sharded):
    import lazytpu
    from lazytpu import parallel

    mesh = lazytpu.Mesh({"data": 2})
    spread = parallel.fully_shard if is_sharded else parallel.data_parallel
    return spread(model, mesh), parallel.shard_batch(batch, mesh)


def as_a_rank(model, batch, is_sharded, rank, folder):
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("lazytpu", f"file://{folder}/store", None, 2, rank)
    model, batch = model.to("lazytpu"), [x.chunk(2)[rank].to("lazytpu") for x in batch]
    if not is_sharded:
        return torch.nn.parallel.DistributedDataParallel(model), batch
    for block in getattr(model, "blocks", ()):
        fully_shard(block)
    return fully_shard(model), batch


def work(options):
    """Times a round of steps for each line that it reads."""
    import torch

    import lazytpu
    from benchmarks import workloads

    model, *batch = workloads.build(options.workload)
    if options.rank is None:
        model, (x, y) = on_a_mesh(model, batch, options.fsdp)
    else:
        model, (x, y) = as_a_rank(model, batch, options.fsdp, options.rank, options.worker)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(x, y):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step = lazytpu.jit(step) if options.jit else step
    for line in sys.stdin:
        lazytpu.reset_metrics()
        start, start_cpu = time.perf_counter(), time.process_time()
        for _ in range(steps := int(line)):
            loss = step(x, y)
            lazytpu.mark_step()
        figures = {"loss": loss.item(), "ms": 1000 * (time.perf_counter() - start) / steps}
        figures["cpu"], metrics = time.process_time() - start_cpu, lazytpu.metrics()
        figures |= {"programs": metrics.executions / steps, "replays": metrics.replays / steps}
        print(json.dumps(figures), flush=True)


def take_round(workers, steps):
    for worker in workers:
        print(steps, file=worker.stdin, flush=True)
    lines = [next(line for line in worker.stdout if line.startswith("{")) for worker in workers]
    answers = [json.loads(line) for line in lines]
    slowest = max(answers, key=lambda answer: answer["ms"])
    loss, cpu = (sum(answer[name] for answer in answers) for name in ("loss", "cpu"))
    return slowest | {"loss": loss / len(answers), "cpu": cpu}


def measure(options):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(devices, *arguments):
            settings = {"JAX_NUM_CPU_DEVICES": devices, "LAZYTPU_CACHE_DIR": folder}
            environment = {"LAZYTPU_PLATFORM": "cpu", "OMP_NUM_THREADS": "1", **os.environ}
            environment["LAZYTPU_COMPILE"] = "whole"  # the steady state, with no wait for it
            command = [sys.executable, "-m", "benchmarks.ddp", *sys.argv[1:], "--worker", folder]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen([*command, *arguments], env=environment | settings, **pipes)
            stack.callback(worker.wait)
            return worker

        sides = [[start("2")], [start("1", f"--rank={rank}") for rank in range(2)]]
        for worker in (*sides[0], *sides[1]):  # all first, since ranks leave together
            stack.callback(worker.stdin.close)
        for side in sides:
            take_round(side, WARM_UP_STEPS)
        return [[take_round(x, STEPS_PER_ROUND) for x in sides] for _ in range(options.rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workload", default="gpt", choices=["gpt", "mlp", "deep"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 against parallel.fully_shard")
    parser.add_argument("--jit", action="store_true", help="both sides under lazytpu.jit")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    rounds = measure(options)
    mesh, ranks = (min(side, key=lambda answer: answer["ms"]) for side in zip(*rounds, strict=True))
    gap = max(abs(a["loss"] - b["loss"]) for a, b in rounds)
    for name, side in [("one process, two devices", mesh), ("two processes", ranks)]:
        print(
            f"{name}: {side['ms']:.0f} ms, {side['programs']:g} programs and "
            f"{side['replays']:g} replays a step"
        )
    ratio = ranks["ms"] / mesh["ms"]
    cpu_ratio = statistics.median(b["cpu"] / a["cpu"] for a, b in rounds)
    print(f"ratio {ratio:.2f} ({cpu_ratio:.2f} of CPU time), largest loss difference {gap:.0e}")
    return int(gap > 1e-2 or ratio > TARGETS.get((options.jit, options.fsdp), ratio))


if __name__ == "__main__":
    sys.exit(main())
