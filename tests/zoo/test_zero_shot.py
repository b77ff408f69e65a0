"""Tiny random CLIP and SigLIP checkpoints, against Hugging Face's own forward pass."""

import functools
import io
import string
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
import transformers as hf
from naive import seeded
from torch.nn import functional as F

from tta_core import adapt, evaluate, list_methods, load_model, stream
from tta_core.parts.views import encode_views
from tta_core.streams import image_set

CLASSES, SIDE, LENGTH = ["cat", "dog", "airplane"], 16, 64
TOWER = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
VISION = TOWER | {"num_hidden_layers": 3, "image_size": SIDE, "patch_size": 8}
TEXT = TOWER | {"num_hidden_layers": 1, "max_position_embeddings": LENGTH}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def clip(folder):
    letters = string.ascii_lowercase + ".,-"
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({word: index for index, word in enumerate(words)}, [])
    crop = {"height": SIDE, "width": SIDE}
    pixels = hf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=crop, **STATISTICS)
    text = TEXT | special_tokens(tokenizer)
    config = hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=6)
    return hf.CLIPModel(config), hf.CLIPProcessor(pixels, tokenizer)


def siglip(folder):
    trained, words = io.BytesIO(), [*string.ascii_lowercase, "the", "art", "of", "photo", "image"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=trained,
        model_type="bpe",
        vocab_size=200,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(trained.getvalue())
    tokenizer = hf.SiglipTokenizer(str(folder / "spiece.model"), model_max_length=LENGTH)
    pixels = hf.SiglipImageProcessor(size={"height": SIDE, "width": SIDE}, **STATISTICS)
    config = hf.SiglipConfig(text_config=TEXT | special_tokens(tokenizer), vision_config=VISION)
    return hf.SiglipModel(config), hf.SiglipProcessor(pixels, tokenizer)


def special_tokens(tokenizer):
    names = "bos_token_id", "eos_token_id", "pad_token_id"
    return {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in names}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(make):
        folder = tmp_path_factory.mktemp(make.__name__)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            theirs, processor = make(folder)
        theirs.eval().requires_grad_(False).logit_scale.fill_(3.0)
        theirs.save_pretrained(folder), processor.save_pretrained(folder)
        ours = load_model(folder, classes=CLASSES)
        return SimpleNamespace(folder=folder, ours=ours, theirs=theirs, processor=processor)

    return saved


@pytest.fixture(params=[clip, siglip])
def both(request, checkpoint):
    return checkpoint(request.param)


def images(height=SIDE, width=SIDE, count=4):
    """Smooth bytes, so that a pixel's shift is a small change."""
    coarse = 0.2 + 0.6 * torch.rand(count, 3, 3, 3, generator=seeded())
    return (255 * F.interpolate(coarse, (height, width), mode="bilinear")).byte()


def their_output(both, pixels, template="a photo of a {}."):
    padding = "max_length" if isinstance(both.theirs, hf.SiglipModel) else True
    prompts = [template.format(name) for name in CLASSES]
    inputs = both.processor(text=prompts, images=list(pixels), padding=padding, return_tensors="pt")
    # SigLIP is trained without a mask, and its released tokenizer returns none.
    return both.theirs(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)


def test_logits_are_the_checkpoints_own(both):
    expected = their_output(both, images()).logits_per_image - getattr(both.theirs, "logit_bias", 0)
    torch.testing.assert_close(both.ours(images() / 255), expected, rtol=0, atol=1e-4)
    assert expected.std(0).min() > 0.01 and expected.std(1).min() > 0.01
    assert both.ours.class_names == tuple(CLASSES) and both.ours.input_size == (3, SIDE, SIDE)
    assert not any(layer.training for layer in both.ours.modules())


@pytest.mark.parametrize("templates", ["art of {}", ["{}.", "a bad photo of the {}."]])
def test_templates_are_averaged_as_directions(both, templates):
    listed = [templates] if isinstance(templates, str) else templates
    outputs = [their_output(both, images(), template) for template in listed]
    text = F.normalize(sum(output.text_embeds for output in outputs))
    expected = torch.tensor(3.0).exp() * outputs[0].image_embeds @ text.T
    ours = load_model(both.folder, classes=CLASSES, templates=templates)
    torch.testing.assert_close(ours(images() / 255), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [(8, 8), (40, 40), (32, 64), (48, 24), (6, 12)])
def test_other_sizes_are_fitted_as_the_processor_fits_them(both, size):
    pixels, base = images(*size), both.ours.base
    expected = both.processor(images=list(pixels), return_tensors="pt").pixel_values
    found = base.network.fit((pixels / 255 - base.mean) / base.std)
    assert ((found - expected) * base.std).abs().mean() < 1.5 / 255


@pytest.mark.parametrize("size", [(8, 8), (6, 12)])
def test_the_first_view_of_a_small_image_is_the_plain_one(both, size):
    x, tta = images(*size) / 255, adapt(both.ours, "source")
    plain = tta(x)
    views = encode_views(tta.net, x, 2, seeded)[1]
    assert (views[:, 0] - plain).abs().max() < 0.15 * plain.std(0).max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": "cat"}, "two or more names"),
        ({"classes": ["cat"]}, "two or more names"),
        ({"classes": ["cat", " "]}, "two or more names"),
        ({"classes": [0, 1]}, "two or more names"),
        ({"classes": ["cat", "dog", "cat"]}, "'cat' twice"),
        ({"classes": ["cat", "dog" * 30]}, rf"'a photo of a dogdog.* takes {LENGTH}\."),
        ({"classes": CLASSES, "templates": "a photo"}, "needs {} for the class name"),
        ({"classes": CLASSES, "templates": []}, "needs {} for the class name"),
        ({"templates": "art of {}"}, "templates= needs classes="),
    ],
)
def test_bad_classes_and_templates(checkpoint, arguments, message):
    with pytest.raises(ValueError, match=message):
        load_model(checkpoint(clip).folder, **arguments)


@pytest.mark.parametrize("kind", [str, lambda folder: folder], ids=["str", "Path"])
def test_a_checkpoint_without_classes_says_to_add_them(both, kind, monkeypatch):
    monkeypatch.delattr("timm.create_model")  # it would look for the folder's name on the hub
    with pytest.raises(ValueError, match=r"add classes=\[names\]"):
        load_model(kind(both.folder))


def test_classes_are_refused_for_another_kind_of_checkpoint(tmp_path):
    hf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"CLIP and SigLIP checkpoints, and .* is a vit"):
        load_model(tmp_path, classes=CLASSES)


def test_random_weights_repeat_and_leave_the_global_generator(checkpoint):
    both, before = checkpoint(clip), torch.get_rng_state()
    first, second = (load_model(both.folder, False, classes=CLASSES) for _ in range(2))
    assert before.equal(torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.auxiliary.scale != both.ours.auxiliary.scale


@pytest.mark.parametrize(
    ("context", "other"), [("a photo of a", "a image of a"), ("the", "art"), ("a", "x")]
)
def test_span_of_finds_the_context_in_each_prompt(both, context, other):
    text, tokenizer = both.ours.auxiliary, both.processor.tokenizer
    start, ids = text.span_of(context)
    assert start == isinstance(both.theirs, hf.CLIPModel)  # which has a start token
    assert ids.tolist() == tokenizer(context, add_special_tokens=False).input_ids

    # Embeddings put there read as the words that they stand for.
    prompts, reworded = ([f"{words} {name}." for name in CLASSES] for words in (context, other))
    found = text(text.ids(prompts), text.embedding(text.span_of(other)[1]), start)
    torch.testing.assert_close(found, their_output(both, images(), other + " {}.").text_embeds)
    assert not found.allclose(text(text.ids(prompts))) and found.equal(text(text.ids(reworded)))


@pytest.mark.parametrize("context", ["", "  "])
def test_span_of_needs_a_word(both, context):
    with pytest.raises(ValueError, match="at least one word"):
        both.ours.auxiliary.span_of(context)


@pytest.mark.parametrize("name", [*list_methods(family="prompt"), "tda", "dpe", "tent"])
def test_methods_run_on_clip_as_on_its_own_layers(checkpoint, name):
    model, x = checkpoint(clip).ours, images() / 255
    options = {name: {"views": 4, "keep": 0.5} for name in ("zero", "vte", "tpt", "c_tpt", "dpe")}
    options["foa"] = {"source": [1 - x], "population": 4}
    fast, plain = (adapt(model, name, fast=on, **options.get(name, {})) for on in (True, False))
    for batch in x.split(2):
        logits = fast(batch)
        torch.testing.assert_close(logits, plain(batch), rtol=0, atol=2e-3)
    assert fast.net.fast and logits.shape == (2, 3)
    assert not logits.allclose(model(batch), rtol=0, atol=1e-4)


def test_tpt_without_a_step_is_the_zero_shot_model(both):
    x = images(count=2) / 255
    found = adapt(both.ours, "tpt", lr=0.0, views=2)(x)
    torch.testing.assert_close(found, both.ours(x), rtol=0, atol=1e-4)


def test_evaluate_caches_features_and_reuses_its_records(both, tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path))
    data = stream(image_set("own", images(), torch.arange(4) % 3))
    for model in (both.ours, load_model(both.folder, classes=CLASSES)):
        evaluate(model, "prompt_ensemble", data, 1, tmp_path / "store", "fp32")
    assert len(list(tmp_path.rglob("*.sqlite"))) == 1
    assert len(list(tmp_path.rglob("*.json"))) == 2
