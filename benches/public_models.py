"""Other people's PyTorch models, with random weights. Each needs the package that it is from."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")

PICTURES = 8, 3, 128, 128


@dataclass(frozen=True)
class Model:
    module: str
    make: Callable[[Any], Any]
    # Of a batch for training.
    shape: tuple[int, ...] = PICTURES
    # Modules that its package imports, and that the model does not need.
    unneeded: tuple[str, ...] = ()
    # A smaller batch to convert it on, since `from_torch` runs it many times.
    example: tuple[int, ...] | None = None

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    def build(self) -> Any:
        for name in self.unneeded:
            sys.modules.setdefault(name, mock.MagicMock(BaseModel=type("Base", (), {})))
        return self.make(importlib.import_module(self.module))


def _torchvision(name: str, **options: Any) -> Model:
    return Model("torchvision.models", lambda models: models.get_model(name, **options))


def _timm(name: str) -> Model:
    return Model("timm", lambda timm: timm.create_model(name))


def _segmenter(name: str) -> Model:
    def make(models: Any) -> Any:
        return getattr(models, name)("resnet18", encoder_weights=None)

    return Model("segmentation_models_pytorch", make)


VISION = {
    **{n: _torchvision(n) for n in ("resnet18", "efficientnet_b0", "convnext_tiny")},
    "shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5"),
    "lraspp_mobilenet_v3_large": _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    **{n: _timm(n) for n in ("mobilenetv4_conv_small", "mobilevit_xxs", "efficientvit_b0")},
    **{n: _timm(n) for n in ("poolformer_s12", "repvit_m0_9")},
    "unet": _segmenter("Unet"),
    "deeplab_v3_plus": _segmenter("DeepLabV3Plus"),
    "yolo11n": Model(
        "ultralytics.nn.tasks", lambda m: m.DetectionModel("yolo11n.yaml", verbose=False)
    ),
}

# A check that the rules which were tuned on the models above hold for others.
OTHER_VISION = {
    **{n: _torchvision(n) for n in ("mobilenet_v2", "mobilenet_v3_small", "resnet50")},
    **{n: _torchvision(n) for n in ("densenet121", "regnet_y_400mf", "squeezenet1_1")},
    **{n: _timm(n) for n in ("ghostnet_100", "edgenext_xx_small", "fastvit_t8", "mixnet_s")},
    **{n: _timm(n) for n in ("convnextv2_atto", "efficientnetv2_rw_t")},
    "fpn": _segmenter("FPN"),
}


def _video(name: str) -> Model:
    clips, example = (2, 3, 16, 112, 112), (2, 3, 8, 32, 32)
    return Model("torchvision.models", lambda m: m.get_model(name), clips, example=example)


def _medical(make: Callable[[Any], Any]) -> Model:
    return Model("monai.networks.nets", make, (2, 1, 64, 64, 64), example=(2, 1, 32, 32, 32))


VOLUMES = {
    **{name: _video(name) for name in ("r2plus1d_18", "r3d_18", "mc3_18")},
    "s3d": Model("torchvision.models", lambda m: m.get_model("s3d"), (1, 3, 16, 224, 224)),
    "unet_3d": _medical(lambda nets: nets.BasicUNet(3, 1, 2)),
    "residual_unet_3d": _medical(
        lambda nets: nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    ),
    "seg_res_net": _medical(lambda nets: nets.SegResNet(3, 16, 1, 2)),
}


def _amplifier(wavenet: Any) -> Any:
    common = {"condition_size": 1, "kernel_size": 3, "activation": "Tanh"}
    stacks = [
        {
            **common,
            "input_size": inputs,
            "channels": channels,
            "dilations": [2**power for power in range(10)],
            "head": {"out_channels": outputs, "kernel_size": 1, "bias": outputs == 1},
        }
        for inputs, channels, outputs in [(1, 16, 8), (16, 8, 1)]
    ]
    return wavenet.WaveNet.init_from_config({"layers_configs": stacks, "head_scale": 0.02})


def _chain(*parts: Any) -> Any:
    return importlib.import_module("torch.nn").Sequential(*parts)


def _hifi_gan(models: Any) -> Any:
    """The second of its three sizes."""
    blocks = [[1, 3, 5]] * 3, [3, 7, 11]
    return models.HifiganGenerator(80, 1, "1", *blocks, [16, 16, 4, 4], 128, [8, 8, 2, 2])


def _audio(module: str, make: Callable[[Any], Any], *shape: int) -> Model:
    others = (
        "argbind audiotools audiotools.ml torchaudio._extension torchaudio.functional.filtering"
    )
    return Model(module, make, shape, tuple(others.split()))


AUDIO = {
    "amplifier_wavenet": _audio("nam.models.wavenet", _amplifier, 4, 8192),
    "amplifier_lstm": _audio("nam.models.recurrent", lambda m: m.LSTM(8), 4, 256),
    "encodec": _audio(
        "encodec.modules", lambda m: _chain(m.SEANetEncoder(), m.SEANetDecoder()), 2, 1, 9600
    ),
    "encodec_discriminator": _audio(
        "encodec.msstftd", lambda m: m.MultiScaleSTFTDiscriminator(8), 2, 1, 9600
    ),
    "demucs": _audio(
        "demucs.demucs", lambda m: m.Demucs(["a", "b"], channels=16, depth=5), 2, 2, 16000
    ),
    "hybrid_demucs": _audio(
        "demucs.hdemucs", lambda m: m.HDemucs(["a", "b"], channels=16), 2, 2, 16000
    ),
    "denoiser": _audio("denoiser.demucs", lambda m: m.Demucs(hidden=24), 2, 1, 16000),
    "dac": _audio(
        "dac.model.dac",
        lambda m: _chain(m.Encoder(16, [2, 4, 8, 8], 256), m.Decoder(256, 256, [8, 8, 4, 2])),
        2,
        1,
        8192,
    ),
    "conv_tasnet": _audio(
        "torchaudio.models", lambda m: m.ConvTasNet(msk_num_stacks=1), 2, 1, 8000
    ),
    "wav2letter": _audio("torchaudio.models", lambda m: m.Wav2Letter(), 2, 1, 16000),
    "hifi_gan": _audio("speechbrain.lobes.models.HifiGAN", _hifi_gan, 4, 80, 32),
    "hifi_gan_discriminator": _audio(
        "speechbrain.lobes.models.HifiGAN", lambda m: m.DiscriminatorP(3), 4, 1, 8192
    ),
    "ecapa_tdnn": _audio(
        "speechbrain.lobes.models.ECAPA_TDNN", lambda m: m.ECAPA_TDNN(80), 4, 200, 80
    ),
    "inception_time": _audio(
        "tsai.models.InceptionTime", lambda m: m.InceptionTime(3, 10), 16, 3, 256
    ),
}
