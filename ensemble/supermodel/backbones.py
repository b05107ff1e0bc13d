"""The paper's backbones, at the path that released programs import them from."""

from ensemble.supermodel.paper.backbones import resnet164, vgg16, wide_resnet

__all__ = ["resnet164", "vgg16", "wide_resnet"]
