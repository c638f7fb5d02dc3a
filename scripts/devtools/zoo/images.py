"""Classifiers of images. Those with learned positions have only their batch open."""

from functools import partial

from devtools.zoo.network import BATCH, IMAGE, IMAGE_SIZES, SQUARE_IMAGE, encoder, published

_any_size = partial(published, ports=IMAGE, sizes=IMAGE_SIZES, results=["logits"], num_labels=100)
_square = partial(published, ports=SQUARE_IMAGE, sizes=BATCH, results=["logits"], num_labels=100)
_FEW = [1, 1, 2, 1]

NETWORKS = [
    _any_size(
        "efficientnet",
        "EfficientNetForImageClassification",
        width_coefficient=1.0,
        depth_coefficient=0.5,
        hidden_dim=1280,
    ),
    _any_size("convnext", "ConvNextForImageClassification", depths=_FEW),
    _any_size("mobilenet-v2", "MobileNetV2ForImageClassification", tf_padding=False),
    _any_size(
        "convnext-v2", "ConvNextV2ForImageClassification", depths=_FEW, hidden_sizes=[48, 96, 192, 384]
    ),
    _any_size("mobilenet-v1", "MobileNetV1ForImageClassification", tf_padding=False),
    _square(
        "mobilevit",
        "MobileViTForImageClassification",
        hidden_sizes=[64, 80, 96],
        neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
        expand_ratio=2.0,
    ),
    _any_size(
        "regnet",
        "RegNetForImageClassification",
        depths=_FEW,
        hidden_sizes=[48, 104, 208, 440],
        groups_width=8,
    ),
    _square("swin", "SwinForImageClassification", depths=[2, 2, 2], num_heads=[3, 6, 12]),
    _any_size("poolformer", "PoolFormerForImageClassification", depths=_FEW),
    _square("vit", "ViTForImageClassification", **encoder()),
    _any_size(
        "resnet",
        "ResNetForImageClassification",
        depths=_FEW,
        layer_type="basic",
        hidden_sizes=[64, 128, 256, 512],
    ),
    _square("levit", "LevitForImageClassification", depths=[1, 1, 1]),
    _any_size("cvt", "CvtForImageClassification", depth=[1, 2, 3]),
    _square("beit", "BeitForImageClassification", use_relative_position_bias=True, **encoder()),
]
