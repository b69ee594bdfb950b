"""The accuracy of `FeatureMatcher` and its peers on untextured parts, pasted into real photos with --data."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

import ftorch
from benchmarks.harness import parse_arguments
from benchmarks.locate import PEERS, Locator, make_feature_matcher
from benchmarks.locate_parts import HELD_OUT_KINDS, PART_KINDS, make_part
from benchmarks.locate_scenes import OCCLUDERS, Instance, add_sensor_noise, make_background, paste_part

FIRST_SEED = 20_000  # the verifier and the constants were fitted on seeds below 10,000
TOLERANCE, COARSE_TOLERANCE = 4.0, 10.0  # pixels; the template peers do not refine their grid of poses
PHOTO_PATTERNS = ("bop/lmo_photos/**/gray/*.png", "thermal/**/*.jpg", "corners/*.png")


class Setting(NamedTuple):
    """The kinds and sizes of parts, the number of instances in each image, and the number of trials."""

    kinds: tuple[str, ...] = PART_KINDS + HELD_OUT_KINDS
    size_range: tuple[int, int] = (60, 140)
    instance_count: int = 1
    trial_count: int = 110


MAIN_SETTING = Setting()
PEER_SETTING = Setting(trial_count=33)  # the first trials of the main setting
OTHER_SETTINGS = {
    "Kinds of part that were not trained on": Setting(kinds=HELD_OUT_KINDS, trial_count=30),
    "Small parts, 36 to 60 px": Setting(size_range=(36, 60), trial_count=33),
    "Four instances in each image": Setting(instance_count=4, trial_count=11),
}


class Trial(NamedTuple):
    """A part, and the same photo with and without it."""

    part: np.ndarray
    instances: list[Instance]
    positive: Tensor
    negative: Tensor


def make_trials(data: Path | None, setting: Setting) -> Iterator[Trial]:
    paths = [path for pattern in PHOTO_PATTERNS for path in sorted(data.glob(pattern))] if data else []
    order = np.random.default_rng(FIRST_SEED).permutation(len(paths))
    for index in range(setting.trial_count):
        generator = np.random.default_rng([FIRST_SEED + index, len(setting.kinds), setting.instance_count])
        if paths:
            photo = ftorch.io.read_photo(paths[order[index % len(paths)]]).mean(0).numpy()
        else:
            photo = make_background(generator, (480, 640))
        kind, size = setting.kinds[index % len(setting.kinds)], int(generator.integers(*setting.size_range))
        part, image, instances = make_part(generator, kind, size), photo, []
        quadrants = (np.array([[1, 1], [3, 1], [1, 3], [3, 3]]) / 4 * photo.shape[::-1])[: setting.instance_count]
        for center in quadrants if setting.instance_count > 1 else [None]:
            image, instance = paste_part(generator, image, part, occluder=generator.choice(OCCLUDERS), center=center)
            instances.append(instance)
        yield Trial(part, instances, add_sensor_noise(generator, image), add_sensor_noise(generator, photo))


def report_method(name: str, make_locator: Callable[[np.ndarray], Locator], trials: Iterator[Trial]) -> str:
    """One table row. An instance is found if one of the best matches, one for each instance, is within `TOLERANCE`."""
    errors, false_matches, seconds = [], [], []
    for trial in trials:
        locate = make_locator(trial.part)
        start = time.process_time()
        transforms = locate(trial.positive)[: len(trial.instances)]
        seconds.append(time.process_time() - start)
        errors += [instance.measure_error(transforms).min(initial=np.inf) for instance in trial.instances]
        false_matches.append(len(locate(trial.negative)) > 0)
    hits = [error for error in errors if error <= TOLERANCE]
    found, false = f"{len(hits)} of {len(errors)}", f"{sum(false_matches)} of {len(false_matches)}"
    median_error = f"{np.median(hits):.2f}" if hits else ""
    coarse_count = sum(error <= COARSE_TOLERANCE for error in errors)
    return f"| {name} | {found} | {coarse_count} | {false} | {median_error} | {np.median(seconds):.2f} |"


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    make_matcher = partial(make_feature_matcher, device=arguments.device)
    rows = [("`FeatureMatcher`", make_matcher, MAIN_SETTING)]
    rows += [(name, make, PEER_SETTING) for name, make in PEERS.items()]
    rows += [(name, make_matcher, setting) for name, setting in OTHER_SETTINGS.items()]
    print("| | Within 4 px | Within 10 px | Images with a false match | Median error, px | CPU s |\n|---|" + "--:|" * 5)
    for name, make_locator, setting in rows:
        trials = make_trials(arguments.data, setting._replace(trial_count=4) if arguments.quick else setting)
        print(report_method(name, make_locator, trials), flush=True)
