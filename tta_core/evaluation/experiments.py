"""The recorded experiments, each declared once."""

from dataclasses import dataclass, field, replace
from typing import Any

from tta_core.evaluation.entries import Choice
from tta_core.prepared import ZERO_SHOT
from tta_core.streams import Stream, stream


@dataclass(frozen=True)
class Experiment:
    model: str
    methods: tuple[str, ...]
    stream: Stream
    seeds: int
    precision: str
    paper_stream: Stream  # the papers' size, on the released archive
    costliest: tuple[str, ...] = ()  # these get the first seed alone
    recipe: str = ""  # for `prepare`, on the stream's training images; or "zero-shot"
    preparation: dict[str, Any] = field(default_factory=dict, hash=False)  # its arguments
    variants: dict[str, Choice] = field(default_factory=dict, hash=False)  # labels with options
    protocol: str = "online"

    @property
    def model_name(self) -> str:
        return self.model if self.recipe in ("", ZERO_SHOT) else f"{self.model}+{self.recipe}"

    def choice(self, label: str) -> Choice:
        return self.variants.get(label, label)

    def seeds_of(self, label: str) -> int:
        return 1 if label in self.costliest else self.seeds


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
    methods=("source", "batch_norm", "tent", "eata", "roid", "t3a", "lame"),
    stream=stream("imagenet-c", order="continual", images=1000, severity=5),
    seeds=1,
    precision="auto",
    paper_stream=stream("imagenet-c-released", order="continual", images=5000, severity=5),
)
_BATCH_METHODS = (
    *("source", "batch_norm", "alpha_bn", "prior_bn", "ema_bn", "med_bn", "iabn", "note"),
    *("t3a", "lame", "adanpc"),
    *("tent", "eta", "eata", "rdumb", "sar", "deyo", "roid", "cmf", "infomax"),
    *("pseudo_label", "rpl", "conjugate_pl", "cotta", "rotta", "petta"),
    *("adacontrast", "rmt", "santa", "gtta"),
    *("actmad", "cafa", "feature_restoration"),
)
_LAGGING_METHODS = ("source", "batch_norm", "ema_bn", "note", "rotta", "petta", "adacontrast")
_ONE_IMAGE_METHODS = ("source", "batch_norm", "prior_bn", "iabn", "dua", "ttaug", "memo")
_ONE_OF_EACH_KIND = ("gaussian_noise", "defocus_blur", "snow", "contrast")
_COSTLIEST = ("cotta", "rmt", "gtta", "adacontrast", "santa", "dua", "memo")


def _cifar(methods: tuple[str, ...], images: int, **changes: Any) -> Experiment:
    ours = replace(_CIFAR.stream, images=images, **changes)
    papers = replace(_CIFAR.paper_stream, **changes)
    costliest = tuple(name for name in methods if name in _COSTLIEST)
    return replace(_CIFAR, methods=methods, stream=ours, paper_stream=papers, costliest=costliest)


EXPERIMENTS = {
    "cifar10-continual": _CIFAR,
    "cifar10-continual-fp32": replace(_CIFAR, precision="fp32", seeds=1),
    "cifar10-methods": _cifar(_BATCH_METHODS, 2000),
    "cifar10-long": replace(
        _cifar(_LAGGING_METHODS, 10_000, corruptions=("gaussian_noise",)), seeds=1
    ),
    "cifar10-one-image": _cifar(_ONE_IMAGE_METHODS, 100, batch_size=1),
    "imagenet-continual": _IMAGENET,
    "imagenet-continual-fp32": replace(_IMAGENET, precision="fp32", methods=("tent",)),
    "imagenet-vit": replace(
        _IMAGENET,
        model="timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
        methods=("source", "tent", "eata", "t3a", "lame"),
        stream=stream("imagenet-c", images=128, corruptions=_ONE_OF_EACH_KIND, batch_size=16),
    ),
}
PROFILES = ("default", "paper")
