"""Image classifiers with torchvision's layers, `state_dict` keys and initialisation."""

from faltung.models.mobilenet import MobileNetV2, mobilenet_v2
from faltung.models.resnet import ResNet, resnet18, resnet34, resnet50, resnet101

__all__ = ["MobileNetV2", "ResNet", "mobilenet_v2", "resnet18", "resnet34", "resnet50", "resnet101"]
