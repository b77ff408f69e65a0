"""Plays a stream to one method at a time, and makes the record of each run."""

import copy
import gc
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import chain, groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from tta_core.downloads import data_dir
from tta_core.engine.precision import resolve_precision
from tta_core.evaluation import records
from tta_core.evaluation.entries import Entry, as_json
from tta_core.evaluation.fingerprint import LIBRARY, fingerprint, weights_digest
from tta_core.evaluation.metrics import Tally
from tta_core.evaluation.records import Record
from tta_core.method import Method
from tta_core.methods import adapt
from tta_core.prepared import ZERO_SHOT
from tta_core.streams import Stream
from tta_core.streams.reader import Step

Device = str | torch.device | None
PROTOCOLS = ("online", "offline")
LARGE = 10**6  # parameters


class Runner:
    """What the runs of one model on one stream share: data, device and digests."""

    def __init__(
        self,
        model: nn.Module,
        stream: Stream,
        precision: str,
        device: Device = None,
        protocol: str = "online",
        cache: bool | None = None,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise ValueError(f"protocol must be 'online' or 'offline', not {protocol!r}.")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module (see load_model), got {model!r}.")
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must be made by stream(), got {type(stream).__name__}.")
        tensors = list(chain(model.parameters(), model.buffers()))
        if device is None:
            device = next((t.device for t in tensors if t.device.type != "cpu"), None)
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
        self.resolved = resolve_precision(precision, self.device, dtype)
        name = getattr(model, "name", None)
        self.name = name if isinstance(name, str) else type(model).__name__
        self.original, self.stream, self.precision = model, stream, precision
        self.protocol = protocol
        cache = getattr(model, "recipe", None) == ZERO_SHOT if cache is None else cache
        self.cache = data_dir() / "cache" / "features" if cache else None
        self.in_place = all(tensor.device == self.device for tensor in tensors)
        self.reader = stream.open()
        self.data_seconds = 0.0
        self._method_code: dict[type, str] = {}

    @cached_property
    def model(self) -> nn.Module:
        return self.original if self.in_place else copy.deepcopy(self.original).to(self.device)

    @cached_property
    def source(self) -> list[tuple[Tensor, Tensor]]:
        with self._handling_data():
            return self.reader.source_batches(self.stream.batch_size)

    @cached_property
    def _shared(self) -> dict[str, Any]:
        with self._handling_data():
            data = self.reader.digest
        return {
            "data": data,
            "weights": weights_digest(self.original),
            "model_code": fingerprint(self.original),
            "library_code": LIBRARY,
            "precision": self.resolved,
            "device": self.device.type,
            "versions": {"python": platform.python_version(), "torch": str(torch.__version__)}
            | {package: version(package) for package in ("numpy", "pillow")},
        }

    def identify(self, entry: Entry, seed: int) -> Record:
        """The head of a run's record: what was asked for, what was found here, and their key."""
        stream = replace(self.stream, seed=seed)
        declared = records.declare(self.name, entry, stream, self.precision, self.protocol)
        if entry.method not in self._method_code:
            self._method_code[entry.method] = fingerprint(entry.method)
        found = self._shared | {"method_code": self._method_code[entry.method]}
        found["defaults"] = as_json(entry.method.check_options({}))
        if "source" in entry.method.card.needs:
            with self._handling_data():
                found["source_data"] = self.reader.source.digest
        key = records.key_of(declared, found)
        return {"format": records.FORMAT, "key": key, "declared": declared, "found": found}

    def run(self, entry: Entry, seed: int, batches: int | None = None) -> Record:
        """The record of a run over the whole stream, or over its first `batches`."""
        from tqdm import tqdm

        if sum(p.numel() for p in self.original.parameters()) > LARGE:
            gc.collect()  # the last run's adapter holds cycles, and may hold gigabytes
        head = self.identify(entry, seed)
        source = self.source if "source" in entry.method.card.needs else None
        settings = {"source": source, "seed": seed, "precision": self.precision}
        tta = adapt(self.model, entry.method, cache=self.cache, **settings, **entry.options)
        tally, title = Tally(self.stream), f"{entry.label}, seed {seed}"
        scored = islice(self._play(tta, replace(self.stream, seed=seed)), batches)
        for step, logits, seconds in tqdm(scored, title, len(self.stream), False, disable=None):
            self._check_classes(logits)
            tally.add(step, logits, seconds)
        if preparation := getattr(self.original, "preparation", None):
            head["preparation"] = preparation
        return head | {
            "precision": tta.precision,
            "options": as_json(tta.options),
            "hardware": self._hardware(),
            "domains": tally.by_domain(),
            "timeline": tally.timeline,
        }

    def _play(self, tta: Method, stream: Stream) -> Iterator[tuple[Step, Tensor, float]]:
        """Each batch with its logits and their cost. Offline, a stretch is first seen whole."""
        rehearsal = groupby(self._steps(stream), lambda step: step.segment)
        for segment, steps in groupby(self._steps(stream), lambda step: step.segment):
            if stream.order == "reset" and segment:
                tta.reset()
            offline, owed = self.protocol == "offline", 0.0
            for step in next(rehearsal)[1] if offline else ():
                owed += self._timed(tta, tta, step)[1]
            for step in steps:
                logits, seconds = self._timed(tta, tta.predict if offline else tta, step)
                yield step, logits, seconds + owed
                owed = 0.0

    def _steps(self, stream: Stream) -> Iterator[Step]:
        steps = self.reader.steps(stream)
        for _ in range(len(stream)):
            with self._handling_data():
                step = next(steps)
            yield step

    def _timed(
        self, tta: Method, call: Callable[[Tensor], Tensor], step: Step
    ) -> tuple[Tensor, float]:
        """Cached features count at what they once cost, so that the order of runs is no matter."""

        def clock() -> float:
            return time.perf_counter() + (tta.net.cache.seconds_saved if tta.net.cache else 0)

        with self._handling_data():
            images = step.pixels.to(self.device).float().div_(255)
        started = clock()
        logits = call(images).detach().cpu()  # the copy waits for a GPU to finish
        return logits, clock() - started

    def _check_classes(self, logits: Tensor) -> None:
        dataset = self.stream.dataset
        spare = logits.shape[-1] - dataset.classes
        # A user's own sample need not hold every class.
        if logits.ndim != 2 or spare < 0 or (spare and dataset.contents is None):
            raise ValueError(
                f"{self.name} gives logits of shape {tuple(logits.shape)}, "
                f"but {dataset.name} has {dataset.classes} classes."
            )

    def _hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} {capability}, {torch.get_num_threads()} threads"

    @contextmanager
    def _handling_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.data_seconds += time.perf_counter() - started
