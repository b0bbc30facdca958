"""Converts the official checkpoints into this package's networks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from feature_frontend.errors import InputError
from feature_frontend.networks.checkpoint_reader import read_tensors
from feature_frontend.networks.extractors.liftfeat import RELEASED, LiftFeat
from feature_frontend.networks.extractors.r2d2 import R2D2
from feature_frontend.networks.extractors.superpoint import SuperPoint
from feature_frontend.networks.matchers.superglue import SuperGlue
from feature_frontend.networks.weights import WEIGHTS, load_network, load_weights

# A checkpoint names its network in Python, which the authors' code passes to `eval`.
R2D2_NAME = re.compile(r"(Fast_)?Quad_L2Net_ConfCFS\((?:mchan=(\d{1,2}))?\)")
R2D2_KEYS = {
    r"(module\.)?ops": "trunk",
    r"(module\.)?clf": "reliability",
    r"(module\.)?sal": "repeatability",
}
SUPERPOINT_KEYS = {
    r"conv(\d)a": r"trunk.stages.stage\1.0",
    r"conv(\d)b": r"trunk.stages.stage\1.2",
    "convPa": "trunk.keypoint_head.0",
    "convPb": "trunk.keypoint_head.2",
    "convDa": "trunk.descriptor_head.0",
    "convDb": "trunk.descriptor_head.2",
}
LIFTFEAT_KEYS = {
    **SUPERPOINT_KEYS,
    "fine_matcher": None,
    r"upsample(\d)\.conv": r"trunk.rises.from\1.0",
    r"upsample(\d)\.bn": r"trunk.rises.from\1.1",
    r"conv_fusion\d(\d)": r"trunk.merges.from\1",
    **{rf"keypoint_head\.layer{i + 1}\.layer": f"trunk.keypoint_head.{i}" for i in range(5)},
    r"keypoint_head\.conv": "trunk.keypoint_head.5.0",
    r"keypoint_head\.bn": "trunk.keypoint_head.5.1",
    r"descriptor_head\.layer\.(\d)\.layer": r"trunk.descriptor_head.\1",
    r"depth_head\.upsampleD(\w)\.conv": r"trunk.rises.\1.0",
    r"depth_head\.upsampleD(\w)\.bn": r"trunk.rises.\1.1",
    r"depth_head\.convDep(\w)": r"trunk.merges.\1.0",
    r"depth_head\.bnDep(\w)": r"trunk.merges.\1.1",
    r"feature_boost\.denc\.encoder": "trunk.descriptor_encoder",
    r"feature_boost\.nenc\.encoder": "trunk.normal_encoder",
    r"feature_boost\.attn_proj\.layers\.(\d)\.attn": r"trunk.layers.\1",
    r"feature_boost\.attn_proj\.layers\.(\d)\.ffn\.mlp": r"trunk.layers.\1.feed_forward",
}
SUPERGLUE_KEYS = {
    r"kenc\.encoder": "encoder",
    r"gnn\.layers\.(\d+)\.attn": r"trunk.layers.\1",
    r"gnn\.layers": "trunk.layers",
    "final_proj": "projection",
    "bin_score": "dustbin",
}


def read_checkpoint(path: Path, levels: int = 1) -> nn.Module:
    """Return the network of an official R2D2, LiftFeat, SuperPoint or SuperGlue checkpoint.

    Args:
        path: The checkpoint. With `levels` above 1, it may also be an R2D2 model directory.
        levels: The number of levels of R2D2's image pyramid.

    Raises:
        InputError: The file is corrupt, or holds another network.
    """
    if levels > 1 and (path / WEIGHTS).is_file():
        own = load_network(R2D2, path / WEIGHTS)
        return load_weights(R2D2(**{**own.settings, "levels": levels}), own.state_dict(), path)  # type: ignore[arg-type]
    tensors = read_tensors(path)
    if name := R2D2_NAME.fullmatch(str(tensors.get("net"))):
        network = R2D2(multiplier=int(name[2] or 4), pooled=bool(name[1]), levels=levels)
        return load_weights(network, _rename_keys(tensors.get("state_dict", {}), R2D2_KEYS), path)
    if levels > 1:
        raise InputError(f"{path} is not R2D2, and only R2D2 has a pyramid; drop --levels")
    if "conv_fusion45.weight" in tensors:
        return load_weights(LiftFeat(**RELEASED), _rename_keys(tensors, LIFTFEAT_KEYS), path)
    if "convPa.weight" in tensors:
        return load_weights(SuperPoint(), _rename_keys(tensors, SUPERPOINT_KEYS), path)
    if "bin_score" in tensors:
        return load_weights(
            SuperGlue(), _rename_keys(_convert_to_linear(tensors), SUPERGLUE_KEYS), path
        )
    raise InputError(f"{path} is not a checkpoint of R2D2, LiftFeat, SuperPoint or SuperGlue")


def _rename_keys(tensors: Mapping[str, Any], rules: Mapping[str, str | None]) -> dict[str, Any]:
    """Replace each key's prefix by the first matching rule. None drops an unused tensor."""
    weights = {}
    for key, value in tensors.items():
        pattern = next((p for p in rules if re.match(p, str(key))), None)
        if pattern is None:
            weights[str(key)] = value
        elif (replacement := rules[pattern]) is not None:
            weights[re.sub(pattern, replacement, key, count=1)] = value
    return weights


def _convert_to_linear(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Convert SuperGlue's convolutions of kernel size 1 to linear layers."""
    return {
        k: v[..., 0] if isinstance(v, torch.Tensor) and v.ndim == 3 else v
        for k, v in tensors.items()
    }
