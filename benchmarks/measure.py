"""One measurement: a contestant's time a step and peak memory, in a process of its own."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peer import peer_adapter
from tta_core import adapt, evaluate, load_model, stream
from tta_core.engine.allocator import keep_freed_memory
from tta_core.method import get_method
from tta_core.streams import image_set

T = TypeVar("T")
SECONDS, LEAST_STEPS = 1.5, 2  # timed after the first step, which sets up and is reported apart
# Random weights are unsure of everything. With the filters open, every step does all its work.
OPEN_FILTERS = {"entropy_margin": 1.1, "redundancy": 1.1, "threshold": 0.0}


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int
    evaluate_batches: int


WORKLOADS = {
    "resnet20-1": Workload("cifar10-resnet20", 1, 500),
    "resnet20-200": Workload("cifar10-resnet20", 200, 50),
    "resnet50-64": Workload("timm/resnet50.tv_in1k", 64, 4),
    "vit-16": Workload("timm/vit_base_patch16_224.augreg2_in21k_ft_in1k", 16, 4),
}

# Arguments of `adapt`, apart from "tuned" (the allocator), "peer" and "evaluate".
CONTESTANTS: dict[str, dict[str, Any]] = {
    "peer": {"peer": True},
    "peer, tuned allocator": {"peer": True, "tuned": True},
    "peer, mixed precision": {"peer": True, "precision": "auto"},
    "plain": {"fast": False},
    "plain, tuned allocator": {"fast": False, "tuned": True},
    "plain, mixed precision": {"fast": False, "precision": "auto"},
    "fp32": {},
    "fp32, tuned allocator": {"tuned": True},
    "auto": {"precision": "auto"},
    "auto, tuned allocator": {"precision": "auto", "tuned": True},
    "auto, CUDA graph": {"precision": "auto", "cuda_graph": True},
    "auto, compiled, CUDA graph": {"precision": "auto", "cuda_graph": True, "compile": True},
    "evaluate": {"precision": "auto", "evaluate": True},
}


def in_own_process(function: Callable[..., T], *arguments: Any, fresh: bool = False) -> T:
    """`fresh` starts a new interpreter: slower, but its memory then counts every library page."""
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload([__name__, "timm", "pandas"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes(device: str = "cpu") -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def measure(
    workload: Workload, method: str, contestant: str, device: str, peer: str
) -> dict[str, Any]:
    settings = dict(CONTESTANTS[contestant])
    if settings.pop("tuned", False):
        keep_freed_memory()
    model: Any = load_model(workload.model, pretrained=False).to(device)
    declared = get_method(method).declared_options()
    options = {name: value for name, value in OPEN_FILTERS.items() if name in declared}
    if settings.pop("evaluate", False):
        seconds = _through_evaluate(model, method, options, workload, device)
        return {"seconds": seconds, "peak GB": peak_gigabytes(device)}

    generator = torch.Generator().manual_seed(0)
    x = torch.rand(workload.batch_size, *model.input_size, generator=generator).to(device)
    source = [x[:2]]

    started = time.perf_counter()
    step: Callable[[Tensor], Tensor]
    if settings.pop("peer", False):
        step = peer_adapter(peer, model, method, len(x), source, mixed="precision" in settings)
    else:
        step = adapt(model, method, source=source, **options, **settings)
    first_logits = step(x).detach().float().cpu().numpy()
    first_step = time.perf_counter() - started

    times: list[float] = []
    while len(times) < LEAST_STEPS or sum(times) < SECONDS:
        started = time.perf_counter()
        step(x).detach().cpu()  # the copy waits for a GPU
        times.append(time.perf_counter() - started)
    return {
        "seconds": statistics.median(times),
        "first step": first_step,
        "peak GB": peak_gigabytes(device),
        "logits": first_logits,
    }


def random_images(count: int, size: tuple[int, ...], corrupted: bool = False) -> Any:
    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(256, size=(count, *size), dtype=np.uint8), np.arange(count) % 10
    return image_set("noise", pixels, labels, source=(pixels[:2], labels[:2]), corrupted=corrupted)


def _through_evaluate(
    model: nn.Module, method: str, options: dict[str, Any], workload: Workload, device: str
) -> float:
    """Wall time a batch, with set-up, data and scoring, but without the unadapted model's row."""
    size: Any = model.input_size
    data = random_images(workload.batch_size * workload.evaluate_batches, size)
    images = stream(data, batch_size=workload.batch_size)
    started = time.perf_counter()
    results = evaluate(model, {method: (method, options)}, images, seeds=1, device=device)
    others = results.seconds[results.method != method].sum()
    return (time.perf_counter() - started - others) / len(images)
