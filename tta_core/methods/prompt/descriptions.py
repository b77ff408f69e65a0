import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from tta_core.method import Card
from tta_core.methods.prompt.prompt_ensemble import Reworded
from tta_core.prepared import ZERO_SHOT


class Descriptions(Reworded):
    """Ask for what a class looks like, not only for its name (Menon and Vondrick, 2023).

    Each prompt is a name and one visual feature, as in "zebra, which has black and white stripes".
    A class's score is its mean cosine over them.

    `descriptions` maps each class name to its features. The built-in ones are model-written, four
    a class, for the digits, CIFAR-10, EuroSAT, Caltech101 and PACS. They are not the authors'.
    """

    card = Card(
        name="descriptions",
        title="Description prompts",
        ref=217,
        family="prompt",
        leaf="text-prompting",
        update="on-the-fly",
        inference_data="sample-wise",
        recipe=ZERO_SHOT,
        frozen=True,
        verified="equations",
    )
    descriptions: Mapping[str, Sequence[str]] | None = None

    def text_vectors(self) -> Tensor:
        text, known = self.net.auxiliary, self.descriptions
        if known is None:
            known = json.loads(Path(__file__).with_suffix(".json").read_bytes())
        for name in text.class_names:
            if not known.get(name) or isinstance(known[name], str):
                raise ValueError(
                    f"There is no list of descriptions of {name!r}. Pass descriptions= with one "
                    "for each class, or use 'prompt_ensemble'."
                )
        prompts = [[sentence(name, part) for part in known[name]] for name in text.class_names]
        return text.scale * text.mean_vectors(prompts)


def sentence(name: str, feature: str) -> str:
    first = feature.partition(" ")[0]
    if first in ("a", "an", "used"):
        return f"{name}, which is {feature}"
    if first in ("has", "often", "typically", "may", "can"):
        return f"{name}, which {feature}"
    return f"{name}, which has {feature}"
