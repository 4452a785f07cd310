"""Stock models with seeded weights, to time their layers with nothing to download."""

from tests.torch_helpers import stock


def resnet50_v2():
    return stock("fasterrcnn_resnet50_fpn_v2")


def mobilenet():
    return stock("fasterrcnn_mobilenet_v3_large_fpn")
