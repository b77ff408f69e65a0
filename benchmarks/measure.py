"""One measurement: a contestant's time a step and its peak memory."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.peer import peer_step
from benchmarks.processes import peak_gigabytes
from benchmarks.workloads import SIGLIP, Workload
from tta_core import adapt, evaluate, load_model, stream
from tta_core.engine.allocator import keep_freed_memory
from tta_core.method import Method, get_method
from tta_core.prepare import prepare
from tta_core.prepared import ZERO_SHOT
from tta_core.streams import image_set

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


def save_model(name: str, path: Path) -> None:
    """Drawing a large network's weights takes seconds, and reading them back does not."""
    classes = list("0123456789") if name == SIGLIP[0] else None
    torch.save(load_model(name, pretrained=False, classes=classes), path)


def made_ready(model: Any, method: str) -> Any:
    """With the auxiliary network that the method needs. Its speed does not depend on training."""
    recipe = get_method(method).card.recipe
    if recipe in ("", ZERO_SHOT):
        return model
    if recipe == "dda":
        return prepare(model, recipe)
    x = torch.rand(8, *model.input_size, generator=torch.Generator().manual_seed(0))
    data = x, torch.arange(8), torch.arange(8) % 4
    return prepare(model, recipe, data, cache=False, epochs=int(recipe == "bacs"), lr=0)


def measure(
    workload: Workload, method: str, contestant: str, saved: Path, device: str, peer: str
) -> dict[str, Any]:
    gc.freeze()  # a sweep over all that was imported would swamp a single timed step
    settings = dict(CONTESTANTS[contestant])
    if settings.pop("tuned", False):
        keep_freed_memory()
    model = made_ready(torch.load(saved, weights_only=False).to(device), method)
    if settings.pop("evaluate", False):
        seconds = _through_evaluate(model, method, workload, device)
        return {"seconds": seconds, "peak GB": peak_gigabytes(device)}

    generator, options = torch.Generator().manual_seed(0), workload.options(method)

    def labelled(count: int) -> tuple[Tensor, Tensor]:
        """In 256 levels, so that the peer's PIL images are the same ones."""
        pixels = torch.randint(256, (count, *model.input_size), generator=generator)
        return (pixels / 255).to(device), torch.arange(count) % workload.classes

    x, _ = labelled(workload.images(method))
    source = [labelled(max(len(x), workload.classes if method == "adanpc" else 2))]
    # Random weights predict few classes, and a memory with a quota a class would never fill.
    images, labels = labelled(workload.memory if method in ("rotta", "petta") else 0)

    started = time.perf_counter()
    if settings.pop("peer", False):
        remembered, mixed = list(zip(images, labels.tolist(), strict=True)), "precision" in settings
        step = peer_step(peer, model, method, options, x, source, remembered, mixed)
    else:
        tta: Any = adapt(model, method, source=source, **options, **settings)
        if len(images):
            tta(x[:0])  # sets it up
            tta.memory.offer(images, labels, torch.zeros(len(images)))
        if method == "gtta":  # no option opens its filter
            tta.descend = lambda loss, when=None: Method.descend(tta, loss)
        step = partial(tta, x)
    first_logits = _logits(step)
    first_step = time.perf_counter() - started

    times, second_logits = _time(step, workload.cycle(method), workload.seconds)
    return {
        "seconds": statistics.median(times),
        "timed steps": len(times) * workload.cycle(method),
        "first step": first_step,
        "peak GB": peak_gigabytes(device),
        "logits": (first_logits, second_logits),
    }


def _time(step: Callable[[], Tensor], cycle: int, seconds: float) -> tuple[list[float], np.ndarray]:
    """The mean time a step in each cycle of steps, and the logits of the earliest step."""
    times: list[float] = []
    earliest = None
    while earliest is None or sum(times) * cycle < seconds:
        started = time.perf_counter()
        outputs = [_logits(step) for _ in range(cycle)]
        times.append((time.perf_counter() - started) / cycle)
        earliest = outputs[0] if earliest is None else earliest
        if np.isnan(outputs[-1]).any():
            raise FloatingPointError("The logits hold NaN, so the step may have skipped its work.")
    return times, earliest


def _logits(step: Callable[[], Tensor]) -> np.ndarray:
    return step().detach().float().cpu().numpy()  # the copy waits for a GPU


def random_images(count: int, size: tuple[int, ...], corrupted: bool = False) -> Any:
    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(256, size=(count, *size), dtype=np.uint8), np.arange(count) % 10
    return image_set("noise", pixels, labels, source=(pixels[:2], labels[:2]), corrupted=corrupted)


def _through_evaluate(model: Any, method: str, workload: Workload, device: str) -> float:
    """Wall time a batch, with set-up, data and scoring, but without the unadapted model's row."""
    data = random_images(workload.batch_size * workload.evaluate_batches, model.input_size)
    images, options = stream(data, batch_size=workload.batch_size), workload.options(method)
    started = time.perf_counter()
    results = evaluate(model, {method: (method, options)}, images, seeds=1, device=device)
    others = results.seconds[results.method != method].sum()
    return (time.perf_counter() - started - others) / len(images)
