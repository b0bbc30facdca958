"""Model directories of format 1. The archive holds small random networks that release 0.1 wrote."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import get_matched_points, match_pair

from feature_frontend import Config, Frontend


@pytest.fixture(scope="module")
def stored_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (directory / member.name).parent.mkdir(exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return directory


@pytest.mark.parametrize("extractor", ["liftfeat", "r2d2"])
def test_the_graphs_run(stored_models, frames, extractor):
    matcher = stored_models / "superglue" if extractor == "liftfeat" else "compact"
    config = Config(
        extractor=stored_models / extractor, matcher=matcher, max_keypoints=200, precision="fp32"
    )
    image = frames[0][:160, :200]
    first, second = get_matched_points(match_pair(Frontend(config), image, image))
    assert len(first) > 30 and np.median(np.abs(first - second)) < 0.05


@pytest.mark.parametrize("name", ["liftfeat", "r2d2", "superglue"])
def test_the_weights_load_and_keep_their_identity(stored_models, tmp_path, name):
    pytest.importorskip("torch")
    from feature_frontend.models.registry import read_metadata
    from feature_frontend.networks import export
    from feature_frontend.networks.weights import WEIGHTS, load_network

    metadata = read_metadata(stored_models / name)
    network = load_network(getattr(export, metadata["network"]), stored_models / name / WEIGHTS)
    export.export_model(network, tmp_path, metadata.get("fits"))
    assert read_metadata(tmp_path).items() >= metadata.items()
    if name == "superglue":
        stored, exported = (np.load(d / "check.npz") for d in (stored_models / name, tmp_path))
        assert (stored["expected"] >= 0).any()
        np.testing.assert_array_equal(exported["expected"], stored["expected"])
