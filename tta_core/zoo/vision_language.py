"""Zero-shot classifiers from Hugging Face's CLIP and SigLIP checkpoints."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.prepared import ZERO_SHOT, Prepared
from tta_core.text import Text, cosine_head
from tta_core.zoo.classifier import Classifier


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module, projection: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.projection = encoder, projection or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.encoder(x).pooler_output)


class Fit(nn.Module):
    """Brings images to the encoder's size: SigLIP squashes them, and CLIP takes the centre."""

    def __init__(self, side: int, crops: bool) -> None:
        super().__init__()
        self.side, self.crops = side, crops

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if self.crops:
            short = min(height, width)
            x = x.narrow(2, (height - short) // 2, short).narrow(3, (width - short) // 2, short)
        if x.shape[2:] == (self.side, self.side):
            return x
        return F.interpolate(x, (self.side, self.side), mode="bicubic", antialias=True)


class Tokenize:
    def __init__(self, tokenizer: Any, length: int, pads: bool) -> None:
        self.tokenizer, self.length, self.pads = tokenizer, length, pads

    def __call__(self, prompts: list[str]) -> Tensor:
        rows = self.tokenizer(prompts).input_ids
        longest = max(rows, key=len)
        if len(longest) > self.length:
            raise ValueError(
                f"The prompt {prompts[rows.index(longest)][:80]!r} has {len(longest)} tokens, and "
                f"the text encoder takes {self.length}."
            )
        length, pad = self.length if self.pads else len(longest), self.tokenizer.pad_token_id
        return torch.tensor([row + [pad] * (length - len(row)) for row in rows])


def zero_shot(
    name: str, pretrained: bool, classes: Sequence[str], templates: str | Sequence[str]
) -> Prepared:
    from transformers import AutoConfig, AutoModel, AutoProcessor

    _check_names(classes)
    config = AutoConfig.from_pretrained(name)
    if config.model_type not in ("clip", "siglip"):
        raise ValueError(
            f"classes= is for CLIP and SigLIP checkpoints, and {name} is a {config.model_type}."
        )
    both = (
        AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
        if pretrained
        else AutoModel.from_config(config, dtype=torch.float32)
    ).eval()
    processor, is_clip = AutoProcessor.from_pretrained(name), config.model_type == "clip"

    # SigLIP reads its vector from the last position, so its prompts must have their full length.
    length = config.text_config.max_position_embeddings
    tokenize = Tokenize(processor.tokenizer, length, pads=not is_clip)
    reader = Tower(both.text_model, getattr(both, "text_projection", None))
    table = next(n for n, _ in reader.named_modules() if n.endswith("token_embedding"))
    # SigLIP's bias is the same for all classes, so it changes no softmax.
    text = Text(reader, table, tokenize, classes, both.logit_scale.exp().item())

    side, pixels = config.vision_config.image_size, processor.image_processor
    parts = OrderedDict[str, nn.Module](
        fit=Fit(side, crops=is_clip),
        image=Tower(both.vision_model, getattr(both, "visual_projection", None)),
        head=cosine_head(text.ensemble(templates)),
    )
    size, mean, std = (3, side, side), pixels.image_mean, pixels.image_std
    return Prepared(
        Classifier(nn.Sequential(parts), name, classes, size, mean, std), text, ZERO_SHOT
    )


def _check_names(classes: Sequence[str]) -> None:
    named = not isinstance(classes, str) and all(isinstance(c, str) and c.strip() for c in classes)
    if not named or len(classes) < 2:
        raise ValueError(f"classes must be a list of two or more names, not {classes!r:.80}.")
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"classes holds {twice[0]!r} twice, and no prompt can tell them apart.")
