"""Our state-dict keys, as InsightFace and the published MSML code spell them."""

import re
from collections.abc import Callable, Sequence

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_STEM = ("conv1", "bn1", "prelu")
_BLOCK = ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3")
_BOTTLENECK = ("conv1", "bn1", "prelu1", "conv2", "bn2", "prelu2", "conv3", "bn3")
_LIGHTCNN_RUNS = {"1.0": 1, "1.1": 1, "2.0": 2, "2.1": 2, "3.0": 3, "3.1": 3, "3.2": 4, "3.3": 4}

_ENCODER: Rules = [
    (r"^stem\.(\d)", lambda m: _STEM[int(m[1])]),
    (r"^stages\.(\d)", lambda m: f"layer{int(m[1]) + 1}"),
    (r"body\.(\d)", lambda m: _BLOCK[int(m[1])]),
    ("shortcut", "downsample"),
]
IRESNET: Rules = [
    *_ENCODER,
    (r"embedding\.input_norm", "bn2"),
    (r"embedding\.linear", "fc"),
    (r"embedding\.output_norm", "features"),
]
LIGHTCNN: Rules = [
    ("^stem", "conv1"),
    (
        r"^stages\.(\d\.[02])\.(\d+)\.body\.(\d)",
        lambda m: f"block{_LIGHTCNN_RUNS[m[1]]}.{m[2]}.conv{int(m[3]) + 1}",
    ),
    (r"^stages\.(\d\.[13])\.0", lambda m: f"group{_LIGHTCNN_RUNS[m[1]]}.conv_a"),
    (r"^stages\.(\d\.[13])\.1", lambda m: f"group{_LIGHTCNN_RUNS[m[1]]}.conv"),
    (r"embedding\.1", "fc"),
]
MOBILEFACENET: Rules = [
    ("^stem", "layers.0.layers"),
    (r"^stages\.0\.0", "layers.1.layers"),
    (r"^stages\.(\d)\.0", lambda m: f"layers.{2 * int(m[1])}"),
    (r"^stages\.(\d)\.(\d+)", lambda m: f"layers.{2 * int(m[1]) + 1}.layers.{int(m[2]) - 1}"),
    (r"body\.(\d)", r"layers.\1.layers"),
    (r"embedding\.widen", "conv_sep.layers"),
    (r"embedding\.pool", "features.layers.0.layers"),
    (r"embedding\.project\.(\d)", lambda m: f"features.layers.{int(m[1]) + 1}"),
]
SEGMENTATION: Rules = [
    *_ENCODER,
    ("^norm", "bn2"),
    (r"large_kernels\.(\d)", lambda m: f"gcm{int(m[1]) + 1}"),
    (r"tall_first\.(\d)", lambda m: f"conv_l{int(m[1]) + 1}"),
    (r"wide_first\.(\d)", lambda m: f"conv_r{int(m[1]) + 1}"),
    (r"upsamples\.(\d)", lambda m: f"deconv{int(m[1]) + 1}"),
    ("^logits", "deconv5"),
]
MASKING: Rules = [
    (r"^(\d)", lambda m: f"fm_ops.{int(m[1]) - 1}"),
    ("join", "same_conv"),
    ("blocks", "res_block"),
    (r"body\.(\d)", lambda m: _BOTTLENECK[int(m[1])]),
    ("activation", "prelu3"),
    (r"guide\.mask", "conv_m"),
    (r"guide\.projection", "conv1"),
]


def respell(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key
