"""Times weight deltas against full copies, from the learner through the object store into an engine.

The deltas are those of real Adam steps at a learning rate of 1e-6.
"""

import asyncio
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
import torch

from actors.engines import ENGINES
from benchmarks import workloads
from benchmarks.harness import (
    DTYPE,
    GPU,
    Row,
    create_temporary_directory,
    init_single_rank,
    log_row,
    parse_arguments,
    print_report,
    read_clock,
    summarize_timings,
)
from cluster.runtime.connection import start_local_ray
from learners.learner import Learner, LearnerSpec
from learners.packing import build_packs
from learners.weight_publisher import WeightPublisher
from marl.config.training import TrainConfig
from marl.engine import Engine, EngineSpec, Request
from marl.inference.weight_transfer import SharedWeightBuffer, WeightDelta
from marl.plugins.loader import import_object
from marl.records import Version

LENGTH = 2000 if GPU else 200


def dither_weights(learner: Learner) -> None:
    """Spread the master weights uniformly over their bfloat16 rounding intervals, as long training does.

    A weight just loaded from bfloat16 is at the center of its interval, which would make the first deltas unusually
    small.
    """
    for weight in learner.weights.values():
        bits = weight.to_local().detach().view(torch.int32)
        bits += torch.randint_like(bits, -(1 << 15) + 1, 1 << 15) * (weight.to_local() != 0)


async def time_prefill(engine: Engine) -> float:
    """Return the seconds that `engine` takes to prefill eight fixed prompts."""
    start = read_clock()
    samples = workloads.generate_samples(8, (LENGTH, LENGTH), (1, 1))
    await asyncio.gather(*(engine.generate(Request(sample.tokens, 1, 1.0, 0)) for sample in samples))
    return read_clock() - start


async def send_update(
    buckets: Iterator[list[WeightDelta]], buffer: SharedWeightBuffer, engine: Engine, learner: Learner
) -> Row:
    """Load `buckets` into `engine`, assert that the weights equal the learner's, and return the timings."""
    start = read_clock()
    references = [ray.put(bucket) for bucket in buckets]
    deltas = [delta for reference in references for delta in ray.get(reference)]
    file = buffer.apply_deltas(Version(1, 0), buffer.version, deltas)
    patched = read_clock()
    await engine.load(file)
    row = {
        "seconds": read_clock() - start,
        "paused": read_clock() - patched,
        "megabytes": sum(delta.nbytes for delta in deltas) / 1e6,
    }
    for name, tensor in file.tensors(file.map()):
        assert torch.equal(tensor, learner.weights[name].to_local().to(tensor)), f"{name} is not bit for bit equal"
    return log_row(row | {"prefilling_again": await time_prefill(engine) - await time_prefill(engine)})


async def measure_updates(model: str, repeats: int) -> list[Row]:
    engine = import_object("vllm" if GPU else "transformers", "", ENGINES)(
        EngineSpec(model, DTYPE, 2 * LENGTH, True, 0.2 if GPU else 0)
    )
    learner = Learner(LearnerSpec(model, DTYPE, TrainConfig(), ("agent",), 8 * LENGTH, 0.6 if GPU else 0))
    dither_weights(learner)
    buffer = SharedWeightBuffer(DTYPE, {name: tuple(weight.shape) for name, weight in learner.weights.items()})
    publisher = WeightPublisher(learner.weights, DTYPE)
    rows = {"full copy": [], "deltas": []}

    def run_step(seed: int, **options: Any) -> float:
        samples = workloads.generate_samples(4, (LENGTH, LENGTH), (50, 50), seed)
        return learner.train_step(build_packs(samples, ("agent",), 8 * LENGTH), 1e-6, **options).blocked_seconds

    await send_update(publisher.iter_full_weights(), buffer, engine, learner)
    for repeat in range(1 + repeats):
        run_step(repeat)
        rows["deltas"].append(await send_update(publisher.iter_deltas(), buffer, engine, learner))
        rows["full copy"].append(await send_update(publisher.iter_full_weights(), buffer, engine, learner))
    run_step(1 + repeats)
    with ThreadPoolExecutor(1) as thread:  # as in training: the next step runs while the last one is published
        blocked = run_step(
            0, before_update=thread.submit(lambda: [ray.put(bucket) for bucket in publisher.iter_deltas()]).result
        )
    await engine.close()
    means = {
        method: {key: statistics.mean(row[key] for row in method_rows[1:]) for key in method_rows[0]}
        for method, method_rows in rows.items()
    }
    means["deltas"]["learner_blocked"] = blocked
    return [
        {"method": method} | summarize_timings([row["seconds"] for row in rows[method][1:]]) | mean
        for method, mean in means.items()
    ]


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=4)
    with create_temporary_directory() as directory, start_local_ray(), init_single_rank():
        full, deltas = asyncio.run(
            measure_updates(workloads.get_default_model(directory, arguments.smoke), arguments.repeats)
        )
    ratios = {
        "speedup": full["seconds"] / deltas["seconds"],
        "fraction_of_bytes": deltas["megabytes"] / full["megabytes"],
    }
    print_report("One weight update, bit for bit equal", [full, deltas], arguments.json, **ratios)


if __name__ == "__main__":
    main()
