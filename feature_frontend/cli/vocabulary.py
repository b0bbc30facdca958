"""The `vocabulary` command: train a DBoW2 vocabulary, for ORB-SLAM and loop closure."""

import argparse
from dataclasses import replace
from pathlib import Path

from feature_frontend.cli import common
from feature_frontend.loop_closure.binary_descriptors import binarize_descriptors
from feature_frontend.loop_closure.vocabulary import MAX_BRANCHES, MAX_LEVELS, read_descriptor_id
from feature_frontend.loop_closure.vocabulary_training import (
    DEFAULT_BRANCHES,
    DEFAULT_LEVELS,
    train_vocabulary,
)
from feature_frontend.training.data.images import load_training_images, resize_to_cover
from feature_frontend.training.feature_extractor import FeatureExtractor
from feature_frontend.utils.outputs import stage_file

IMAGE_SIZE = 640, 480


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("inputs", type=Path, nargs="+", help="Image directories, bags or videos.")
    parser.add_argument("--out", type=Path, required=True, help="The text file to write.")
    common.add_overwrite(parser)
    parser.add_argument(
        "--branches",
        type=int,
        choices=range(2, MAX_BRANCHES + 1),
        default=DEFAULT_BRANCHES,
        metavar="K",
        help=f"Children of each node, from 2 to {MAX_BRANCHES}. Default: %(default)s.",
    )
    parser.add_argument(
        "--levels",
        type=int,
        choices=range(1, MAX_LEVELS + 1),
        default=DEFAULT_LEVELS,
        metavar="L",
        help=f"Depth of the tree, from 1 to {MAX_LEVELS}. Default: %(default)s.",
    )
    parser.add_argument(
        "--seed", type=common.make_integer_parser(0), default=0, help="The random seed."
    )
    common.add_topic(parser)
    common.add_settings(parser, ["extractor", "engine", "max_keypoints", "threads"])


def main(options: argparse.Namespace) -> None:
    """Train a vocabulary on `options.inputs` and write it to `options.out`."""
    config = common.load_config(options)
    inputs = [*options.inputs, *common.list_config_inputs(options, config)]
    with stage_file(options.out, inputs, options.overwrite) as path:
        extract_features = FeatureExtractor(config)
        images = load_training_images(options.inputs, options.image_topic)
        descriptors = [
            binarize_descriptors(
                extract_features(resize_to_cover(entry.image, IMAGE_SIZE)).descriptors
            )
            for entry in common.show_progress(images, len(images))
        ]
        vocabulary = train_vocabulary(descriptors, options.branches, options.levels, options.seed)
        replace(vocabulary, descriptor_id=read_descriptor_id(config)).write(path)
    print(f"{vocabulary.is_word.sum()} words from {len(images)} images are in {options.out}")
