"""The text side of a zero-shot classifier, whose last layer holds one text vector a class."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.network import watching

PROMPT = "a photo of a {}."
AT_ONCE = 64  # prompts in one pass


class Text(nn.Module):
    """`tokenize` gives a row of ids a prompt, and `encoder` a vector a row. `embedding` names the
    encoder's table of tokens. A logit is `scale` times a cosine."""

    def __init__(
        self,
        encoder: nn.Module,
        embedding: str,
        tokenize: Callable[[list[str]], Tensor],
        class_names: Sequence[str],
        scale: float,
    ) -> None:
        super().__init__()
        self.encoder, self.embedding_name, self.tokenize = encoder, embedding, tokenize
        self.class_names, self.scale = tuple(class_names), scale

    @property
    def embedding(self) -> Any:
        return self.encoder.get_submodule(self.embedding_name)

    def ids(self, prompts: Iterable[str]) -> Tensor:
        return self.tokenize(list(prompts)).to(self.embedding.weight.device)

    def span_of(self, context: str) -> tuple[int, Tensor]:
        """Where the tokens of a prompt's first words start, and their ids."""
        # Two prompts first differ at their first different word, whatever the tokenizer adds.
        ids = self.ids(["a", "the", f"{context} a", f"{context} the"])
        start, end = (ids[::2] != ids[1::2]).byte().argmax(1).tolist()
        if end <= start or not context.strip():  # a tokenizer may count a space
            raise ValueError(f"context must hold at least one word, not {context!r}.")
        return start, ids[2, start:end]

    def forward(self, ids: Tensor, context: Tensor | None = None, start: int = 0) -> Tensor:
        """Unit vectors. `context` stands in for every prompt's embeddings from `start` on."""

        def substitute(layer: nn.Module, inputs: Any, tokens: Tensor) -> Tensor:
            assert context is not None
            shared = context.expand(len(tokens), -1, -1)
            return torch.cat([tokens[:, :start], shared, tokens[:, start + len(context) :]], 1)

        with nullcontext() if context is None else watching([self.embedding], substitute):
            return F.normalize(self.encoder(ids))

    @torch.no_grad()
    def mean_vectors(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """For each class, the mean of the unit vectors of its prompts."""
        ids = self.ids(prompt for own in prompts for prompt in own)
        vectors = torch.cat([self(some) for some in ids.split(AT_ONCE)])
        return torch.stack([own.mean(0) for own in vectors.split(list(map(len, prompts)))])

    def ensemble(self, templates: str | Sequence[str]) -> Tensor:
        """The rows of the last layer for these templates, in which {} stands for the class."""
        templates = [templates] if isinstance(templates, str) else list(templates)
        if not templates or not all(isinstance(t, str) and "{}" in t for t in templates):
            raise ValueError(f"Each template needs {{}} for the class name; got {templates!r}.")
        prompts = [[t.replace("{}", name) for t in templates] for name in self.class_names]
        return self.scale * F.normalize(self.mean_vectors(prompts))


class Unit(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Cosines are multiplied by about 100, so 16 bits would not do.
        return F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)))


def cosine_head(rows: Tensor) -> nn.Sequential:
    head = nn.utils.skip_init(nn.Linear, rows.shape[1], len(rows), bias=False)
    head.weight = nn.Parameter(rows)
    return nn.Sequential(Unit(), head)
