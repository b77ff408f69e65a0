"""The recorded experiments, each declared once."""

from dataclasses import dataclass, replace

from tta_core.streams import Stream, stream


@dataclass(frozen=True)
class Experiment:
    model: str
    methods: tuple[str, ...]
    stream: Stream
    seeds: int
    precision: str
    paper_stream: Stream  # the papers' size, on the released archive


_CIFAR = Experiment(
    model="cifar10-resnet20",
    methods=(
        "source",
        "batch_norm",
        "alpha_bn",
        "tent",
        "eta",
        "eata",
        "sar",
        "pseudo_label",
        "t3a",
        "lame",
    ),
    stream=stream("cifar10-c", order="continual", images=5000, severity=5),
    seeds=3,
    precision="auto",
    paper_stream=stream("cifar10-c-released", order="continual", images=10_000, severity=5),
)
_IMAGENET = Experiment(
    model="timm/resnet50.tv_in1k",
    methods=("source", "batch_norm", "tent", "eata"),
    stream=stream("imagenet-c", order="continual", images=1000, severity=5),
    seeds=1,
    precision="auto",
    paper_stream=stream("imagenet-c-released", order="continual", images=5000, severity=5),
)
EXPERIMENTS = {
    "cifar10-continual": _CIFAR,
    "cifar10-continual-fp32": replace(_CIFAR, precision="fp32", seeds=1),
    "imagenet-continual": _IMAGENET,
    "imagenet-continual-fp32": replace(
        _IMAGENET, precision="fp32", methods=("source", "batch_norm", "tent")
    ),
}
PROFILES = ("default", "paper")
