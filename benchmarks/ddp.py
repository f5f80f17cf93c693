"""Times a step of DDP on two processes against `data_parallel` on two devices of one.

python -m benchmarks.ddp [--workload gpt] [--rounds 7] [--fsdp]

Both train on the same batch, from cold caches. They take turns, and the best round counts.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

STEPS_PER_ROUND, WARM_UP_STEPS, TARGET = 5, 4, 1.25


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
    for line in sys.stdin:
        lazytpu.reset_metrics()
        start = time.perf_counter()
        for _ in range(steps := int(line)):
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            lazytpu.mark_step()
        figures = {"loss": loss.item(), "ms": 1000 * (time.perf_counter() - start) / steps}
        print(json.dumps(figures | {"programs": lazytpu.metrics().executions / steps}), flush=True)


def take_round(workers, steps):
    for worker in workers:
        print(steps, file=worker.stdin, flush=True)
    lines = [next(line for line in worker.stdout if line.startswith("{")) for worker in workers]
    answers = [json.loads(line) for line in lines]
    slowest = max(answers, key=lambda answer: answer["ms"])
    return slowest | {"loss": sum(answer["loss"] for answer in answers) / len(answers)}


def measure(options):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(devices, *arguments):
            settings = {"JAX_NUM_CPU_DEVICES": devices, "LAZYTPU_CACHE_DIR": folder}
            environment = {"LAZYTPU_PLATFORM": "cpu", "OMP_NUM_THREADS": "1", **os.environ}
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
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    rounds = measure(options)
    mesh, ranks = (min(side, key=lambda answer: answer["ms"]) for side in zip(*rounds, strict=True))
    gap = max(abs(a["loss"] - b["loss"]) for a, b in rounds)
    print(f"one process, two devices: {mesh['ms']:.0f} ms, {mesh['programs']:g} programs a step")
    print(f"two processes: {ranks['ms']:.0f} ms, {ranks['programs']:g} programs a step")
    print(f"ratio {ranks['ms'] / mesh['ms']:.2f}, largest loss difference {gap:.0e}")
    return int(gap > 1e-2 or (not options.fsdp and ranks["ms"] > TARGET * mesh["ms"]))


if __name__ == "__main__":
    sys.exit(main())
