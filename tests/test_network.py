import pytest
import timm
import torch
import torchvision
from torch import nn

from tta_core import Network, adapt


def on_meta(name):
    library, architecture = name.split("/")
    create = torchvision.models.get_model if library == "torchvision" else timm.create_model
    with torch.device("meta"):
        return Network(create(architecture).eval())


@pytest.mark.parametrize(
    ("name", "head", "width", "first_frozen"),
    [
        ("torchvision/resnet50", "fc", 2048, "layer4.0.bn1"),
        ("torchvision/vit_b_16", "heads.head", 768, "encoder.layers.encoder_layer_9.ln_1"),
        ("torchvision/squeezenet1_1", "classifier.1", 512, None),
        ("timm/resnet50_gn", "fc", 2048, "layer4.0.bn1"),
        ("timm/vit_base_patch16_224", "head", 768, "blocks.9.norm1"),
        ("timm/convnext_atto", "head.fc", 320, "stages.3.downsample.0"),
    ],
)
def test_parts_are_found_by_structure(name, head, width, first_frozen):
    net, x = on_meta(name), torch.empty(2, 3, 224, 224, device="meta")
    net.inspect(x)
    assert (net.classes, net.head_name) == (1000, head)
    assert net.features_and_logits(x)[0].shape == (2, width)
    names = {module: name for name, module in net.model.named_modules()}
    frozen = net.norm_layers[len(net.lower_norm_layers) :]
    assert next(map(names.get, frozen), None) == first_frozen


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.classify, self.body, self.unused = nn.Linear(6, 3), nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.classify(self.body(x))


def test_the_head_is_the_last_layer_to_run_not_the_last_declared():
    net, x = Network(HeadFirst()), torch.ones(2, 4)
    net.inspect(x)
    assert net.head_name == "classify"
    assert net.features_and_logits(x)[0].equal(net.model.body(x))


def test_a_named_head_that_does_not_score_the_classes_is_refused():
    for head in ("unused", "body"):
        with pytest.raises(ValueError, match=f"head='{head}'"):
            adapt(HeadFirst(), "t3a", head=head)(torch.ones(2, 4))


def test_a_model_without_a_head_is_told_what_to_do():
    with pytest.raises(ValueError, match="such as 'tent'"):
        adapt(nn.BatchNorm1d(4), "lame")(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("torchvision/vgg11_bn", 8),
        ("torchvision/alexnet", 2),
        ("torchvision/mobilenet_v2", 19),
        ("torchvision/swin_t", 8),
        ("timm/efficientnet_b0", 7),
        ("timm/mixer_s32_224", 8),
        ("timm/regnetx_002", 5),
        ("timm/densenet121", 7),
    ],
)
def test_other_families_have_stages_a_head_and_features(name, stages):
    net = on_meta(name)
    net.inspect(torch.empty(2, 3, 224, 224, device="meta"))
    assert (len(net.stages), net.width) == (stages, net.head.weight.shape[1])


def flat(norm):
    layers = [m for i in (3, 4, 4, 4) for m in (nn.Conv2d(i, 4, 1), norm(4), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).eval()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
def test_a_flat_sequential_has_a_stage_for_each_convolution(norm):
    net = Network(flat(norm))
    net.inspect(torch.ones(2, 3, 2, 2))
    assert [stage[0] for stage in net.stages] == list(net.model[:12:3])
    assert net.lower_norm_layers == net.norm_layers[:3]


def test_parts_can_be_given_by_hand():
    model, x = flat(nn.BatchNorm2d), torch.randn(5, 3, 2, 2, generator=torch.Generator())
    tta = adapt(model, "lame", features="4", stages=["0", "3"])
    tta(x)
    assert tta.net.stages == [tta.net.model[0], tta.net.model[3]]
    with torch.no_grad():  # taken before the ReLU that overwrites them
        torch.testing.assert_close(tta.net.features_and_logits(x)[0], model[:5](x).mean((2, 3)))
