"""Each converter against a reference that reads the official tensor names directly.

The checkpoints have the official names and shapes, and random values.
"""

from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F

from feature_frontend.networks.checkpoint_conversion import read_checkpoint


class RandomCheckpoint(dict):
    """Applies layers by name, and creates each one's tensors at its first use."""

    def get_tensor(self, name, shape, scale, offset=0.0):
        return self.setdefault(name, offset + scale * torch.randn(shape))

    def apply_layer(self, name, x, width, kernel=(3, 3), bias=True):
        shape = width, x.shape[1 if kernel else -1], *kernel
        weight = self.get_tensor(f"{name}.weight", shape, torch.Size(shape[1:]).numel() ** -0.5)
        bias = self.get_tensor(f"{name}.bias", (width,), 0.1) if bias else None
        if not kernel:
            return F.linear(x, weight, bias)
        return (F.conv1d, F.conv2d)[len(kernel) - 1](x, weight, bias, padding="same")

    def apply_batch_norm(self, name, x, affine=True):
        offsets = {"running_mean": 0, "running_var": 1} | (
            {"weight": 1, "bias": 0} if affine else {}
        )
        self[f"{name}.num_batches_tracked"] = torch.tensor(1)
        tensors = [self.get_tensor(f"{name}.{k}", x.shape[1:2], 0.1, v) for k, v in offsets.items()]
        return F.batch_norm(x, *tensors)

    def apply_stage(self, index, x, width):
        for letter in "ab":
            x = self.apply_layer(f"conv{index}{letter}", x, width).relu()
        return x

    def convert(self, directory):
        torch.save(dict(self), directory / "official.pth", _use_new_zipfile_serialization=False)
        return read_checkpoint(directory / "official.pth")


@pytest.fixture
def checkpoint():
    torch.manual_seed(0)
    with torch.no_grad():
        yield RandomCheckpoint()


def test_superpoint(checkpoint, tmp_path):
    image = x = torch.rand(1, 1, 32, 48)
    for index, width in enumerate([64, 64, 128, 128], 1):
        x = checkpoint.apply_stage(index, F.max_pool2d(x, 2) if index > 1 else x, width)
    expected = []
    for head, width in (("P", 65), ("D", 256)):
        hidden = checkpoint.apply_layer(f"conv{head}a", x, 256).relu()
        expected.append(checkpoint.apply_layer(f"conv{head}b", hidden, width, (1, 1)))
    torch.testing.assert_close(checkpoint.convert(tmp_path).trunk(image), expected)


def test_liftfeat(checkpoint, tmp_path):
    def apply_block(convolution, norm, x, width):
        x = checkpoint.apply_layer(convolution, x, width)
        return F.leaky_relu(checkpoint.apply_batch_norm(norm, x), 0.1)

    def apply_basic_layer(name, x, width):
        x = checkpoint.apply_layer(f"{name}.layer.0", x, width, bias=False)
        return checkpoint.apply_batch_norm(f"{name}.layer.1", x, affine=False)

    def apply_linear(name, x, width=64):
        return checkpoint.apply_layer(f"feature_boost.{name}", x, width, ())

    def upsample(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    image = torch.randn(1, 1, 64, 96)
    levels = [image]
    for index, width in enumerate([24, 24, 64, 64, 128], 1):
        levels.append(F.max_pool2d(checkpoint.apply_stage(index, levels[-1], width), 2))
    fused = levels[5]
    for index in (5, 4):
        name = f"upsample{index}"
        coarse = apply_block(f"{name}.conv", f"{name}.bn", upsample(fused), fused.shape[1] // 2)
        inputs = torch.cat([levels[index - 1], coarse], 1)
        fused = checkpoint.apply_layer(f"conv_fusion{index - 1}{index}", inputs, 64)

    logits = descriptors = normals = fused
    for index, width in enumerate([32, 32, 64, 64, 128], 1):
        logits = apply_basic_layer(f"keypoint_head.layer{index}", logits, width).relu()
    logits = checkpoint.apply_layer("keypoint_head.conv", logits, 65)
    logits = checkpoint.apply_batch_norm("keypoint_head.bn", logits)
    for index, width in enumerate([32, 32, 64, 64]):
        descriptors = apply_basic_layer(f"descriptor_head.layer.{index}", descriptors, width)
        descriptors = descriptors if index else descriptors.relu()
    for letter, width in zip("abc", [32, 16, 3]):
        normals, name = upsample(normals), f"depth_head.upsampleD{letter}"
        branch = apply_block(f"{name}.conv", f"{name}.bn", normals, normals.shape[1] // 2)
        names = f"depth_head.convDep{letter}", f"depth_head.bnDep{letter}"
        normals = apply_block(*names, torch.cat([normals, branch], 1), width)
    normals = F.normalize(normals)

    x, encoded_normals = (v[0].flatten(1).T for v in (descriptors, F.pixel_unshuffle(normals, 8)))
    for index, width in enumerate([128, 64, 64, 64]):
        encoded_normals = apply_linear(f"nenc.encoder.{index}", encoded_normals, width)
    hidden = apply_linear("denc.encoder.2", apply_linear("denc.encoder.0", x).relu()).relu()
    x = x + apply_linear("denc.encoder.4", hidden) + encoded_normals
    for name in (f"attn_proj.layers.{index}" for index in range(3)):
        query, key, value = (apply_linear(f"{name}.attn.{n}", x) for n in ("query", "key", "value"))
        x = x + apply_linear(f"{name}.attn.proj", query * (key.softmax(0) * value).sum(0))
        x = x + apply_linear(f"{name}.ffn.mlp.2", apply_linear(f"{name}.ffn.mlp.0", x, 128).relu())
    checkpoint["fine_matcher.0.weight"] = torch.zeros(512, 128)

    expected = logits, x.T.reshape_as(descriptors), F.avg_pool2d(normals, 8)
    actual = checkpoint.convert(tmp_path).trunk(image)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_superglue(checkpoint, tmp_path):
    def apply_mlp(name, x, widths):
        for index, width in enumerate(widths[:-1]):
            x = checkpoint.apply_layer(f"{name}.{3 * index}", x, width, (1,))
            x = checkpoint.apply_batch_norm(f"{name}.{3 * index + 1}", x).relu()
        return checkpoint.apply_layer(f"{name}.{3 * len(widths) - 3}", x, widths[-1], (1,))

    def propagate(name, x, source):
        query, key, value = (
            checkpoint.apply_layer(f"{name}.attn.proj.{index}", inputs, 256, (1,)).view(64, 4, -1)
            for index, inputs in enumerate([x, source, source])
        )
        weights = (torch.einsum("dhn,dhm->hnm", query, key) / 8).softmax(-1)
        message = torch.einsum("hnm,dhm->dhn", weights, value).reshape(1, 256, -1)
        message = checkpoint.apply_layer(f"{name}.attn.merge", message, 256, (1,))
        return x + apply_mlp(f"{name}.mlp", torch.cat([x, message], 1), [512, 256])

    size = torch.tensor([640.0, 480])
    features = [
        (torch.rand(count, 2) * size, F.normalize(torch.randn(count, 256)), torch.rand(count))
        for count in (12, 9)
    ]
    states = []
    for keypoints, descriptors, scores in features:
        inputs = torch.column_stack([(keypoints - size / 2) / (0.7 * 640), scores]).T[None]
        states.append(descriptors.T + apply_mlp("kenc.encoder", inputs, [32, 64, 128, 256, 256]))
    for index in range(18):
        sources = states[::-1] if index % 2 else states
        states = [propagate(f"gnn.layers.{index}", *pair) for pair in zip(states, sources)]
    checkpoint["final_proj.weight"] = torch.randn(256, 256, 1) / 4 / states[0].std()
    first, second = (checkpoint.apply_layer("final_proj", x, 256, (1,))[0] for x in states)
    scores = first.T @ second / 16
    checkpoint["bin_score"] = scores.mean()

    scores = F.pad(scores, (0, 1, 0, 1), value=scores.mean())
    row_masses, column_masses = (
        torch.tensor([1.0] * count + [other_count]).log()
        for count, other_count in pairwise([12, 9, 12])
    )
    for _ in range(100):
        scores = scores.log_softmax(1) + row_masses[:, None]
        scores = scores.log_softmax(0) + column_masses
    actual = checkpoint.convert(tmp_path)(*features, size).log_pairs
    assert scores[:-1, :-1].std() > 0.1
    torch.testing.assert_close(actual, scores[:-1, :-1], atol=1e-2, rtol=0)
