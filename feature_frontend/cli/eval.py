"""Accuracy on data with ground truth, beside the baselines."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from feature_frontend.cli import common
from feature_frontend.config import Config
from feature_frontend.errors import InputError, require_extra
from feature_frontend.evaluation import homographies, stress
from feature_frontend.evaluation.baseline_matchers import (
    PairMatcher,
    create_baselines,
    create_pair_matcher,
    create_wide_baseline_matcher,
)
from feature_frontend.evaluation.scenes import Scene, find_scenes
from feature_frontend.utils.outputs import make_unique_path, stage_directory

PRODUCT_ROW = "feature_frontend"
WARPED_IMAGES_PER_SCENE = 4

Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]
Table = dict[str, dict[str, float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "directories",
        type=Path,
        nargs="+",
        help="Posed scenes or HPatches-style sequences, or directories of them.",
    )
    parser.add_argument("--out", type=Path, help="A new directory for the plots and figures.json.")
    parser.add_argument(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Also evaluate the baselines.",
    )
    parser.add_argument(
        "--stress", action="store_true", help="Also track each video, subsampled and darkened."
    )
    common.add_overwrite(parser)
    common.add_settings(parser)


def main(options: argparse.Namespace) -> None:
    """Evaluate, print the tables, and write them with their plots."""
    config = common.load_config(options)
    output_directory = options.out or Path("evaluation")
    if not options.overwrite:
        output_directory = make_unique_path(output_directory)
    inputs = [*options.directories, *common.list_config_inputs(options, config)]
    patterns = ["*homographies.png", "*relative_pose.png", "known_warps.png", "figures.json"]
    with stage_directory(output_directory, patterns, inputs, options.overwrite) as directory:
        common.print_report(_evaluate(config, options, directory), directory / "figures.json")
    print(f"plots and results are in {output_directory}")


def _evaluate(config: Config, options: argparse.Namespace, output_directory: Path) -> common.Report:
    with require_extra("eval"):
        import matplotlib  # noqa: F401  # Fails before the work, not after it.

        from feature_frontend.evaluation.relative_pose import WIDE_PAIR_SET, select_pairs

    scenes, sequences = _find_data(options.directories)
    matchers: dict[str, PairMatcher] = {PRODUCT_ROW: create_pair_matcher(config)}
    if options.peers:
        matchers |= create_baselines(config.max_keypoints)

    report: common.Report = {}
    if sequences:
        pairs = list(homographies.read_pairs(sequences))
        plot_path = output_directory / "homographies.png"
        report["homographies"] = _evaluate_homographies(matchers, pairs, plot_path)
    if scenes:
        images = [
            scene.load_image(index)
            for scene in scenes
            for index in np.linspace(
                0, len(scene.sensor_frames) - 1, WARPED_IMAGES_PER_SCENE, dtype=int
            )
        ]
        pairs = list(homographies.generate_pairs(images))
        plot_path = output_directory / "synthetic_homographies.png"
        report["synthetic homographies"] = _evaluate_homographies(matchers, pairs, plot_path)
    if narrow_scenes := select_pairs(scenes, lambda name: name != WIDE_PAIR_SET):
        plot_path = output_directory / "relative_pose.png"
        report["relative pose"] = _evaluate_poses(matchers, narrow_scenes, plot_path)
    if wide_scenes := select_pairs(scenes, lambda name: name == WIDE_PAIR_SET):
        matchers = {"match_images": create_wide_baseline_matcher(config), **matchers}
        plot_path = output_directory / "wide_relative_pose.png"
        report["wide-baseline relative pose"] = _evaluate_poses(matchers, wide_scenes, plot_path)
    if options.stress:
        report["minimum matches"] = {
            scene.name: stress.compute_min_match_counts(config, scene)
            for scene in scenes
            if scene.is_video
        }
    return report


def _find_data(directories: Sequence[Path]) -> tuple[list[Scene], list[Path]]:
    scenes, sequences = [], []
    for directory in directories:
        new_scenes, new_sequences = find_scenes(directory), homographies.find_sequences(directory)
        if not new_scenes and not new_sequences:
            raise InputError(
                f"neither {directory} nor its subdirectories have ground truth poses or H_1_2"
            )
        scenes += new_scenes
        sequences += new_sequences
    return scenes, sequences


def _evaluate_homographies(
    matchers: Mapping[str, PairMatcher], pairs: Sequence[homographies.HomographyPair], plot: Path
) -> Table:
    table, curves = {}, {}
    for name, match in matchers.items():
        table[name], accuracies = homographies.evaluate_matcher(match, pairs)
        curves[name] = homographies.THRESHOLDS_PX, accuracies
    _write_plot(curves, "threshold, px", "mean matching accuracy, %", plot)
    return table


def _evaluate_poses(
    matchers: Mapping[str, PairMatcher], scenes: Sequence[Scene], plot: Path
) -> Table:
    from feature_frontend.evaluation import relative_pose

    table, curves, thresholds_deg = {}, {}, np.linspace(0, 10, 101)
    for name, match in matchers.items():
        table[name], errors_by_set = relative_pose.evaluate_matcher(match, scenes)
        errors_deg = np.concatenate(list(errors_by_set.values()))
        curves[name] = thresholds_deg, 100 * (errors_deg[:, None] < thresholds_deg).mean(0)
    _write_plot(curves, "pose error, degrees", "pairs within it, %", plot)
    return table


def _write_plot(curves: Curves, x_label: str, y_label: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(0, 100))
    for name, (x, y) in curves.items():
        axes.plot(x, y, label=name)
    axes.legend()
    figure.savefig(path)
