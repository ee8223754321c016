"""Simulates the accuracy rules on splits that are resampled from recorded matches, whose true drop is thus known."""

from dataclasses import dataclass, replace

import numpy as np

from ghostgraft.orchestrator.objectives.accuracy_rules import find_accuracy_violation, judge_test_accuracy
from ghostgraft.workers.tasks.accuracy_comparison import compare_accuracy
from ghostgraft.workers.tasks.metrics import Matches

CONFIDENCE = 0.25
ROW_FIELDS = ("images", "classes", "hits", "ignored", "confidences")
BISECTION_STEP_COUNT = 14
MAX_LEVEL_SHIFT = 5
MAP_TOLERANCE = 0.0025


@dataclass(frozen=True)
class DeliveryRates:
    """The share of searches that deliver a student.

    Attributes:
        single: If there is one student, and the validation images did not select it.
        ranked: If it is the best of all students on the validation images.
        chain: If all students are tried in a fallback chain, and any is delivered.
    """

    single: float
    ranked: float
    chain: float


def select_rows(matches, rows):
    arrays = {name: getattr(matches, name) for name in ROW_FIELDS}
    return replace(matches, **{name: array[rows] for name, array in arrays.items() if array is not None})


def concatenate_matches(first, second):
    second = replace(second, images=second.images + len(first.objects))
    names = [name for name in (*ROW_FIELDS, "objects") if getattr(first, name) is not None]
    joined = Matches(**{name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in names})
    return select_rows(joined, np.argsort(-joined.confidences, kind="stable"))


def repeat_images(matches, image_counts):
    """Return the matches of a split that holds each image `image_counts` times."""
    row_counts = image_counts[matches.images]
    repeated = select_rows(matches, np.arange(len(row_counts)).repeat(row_counts))
    copy_indices = np.arange(row_counts.sum()) - (row_counts.cumsum() - row_counts).repeat(row_counts)
    images = (image_counts.cumsum() - image_counts)[repeated.images] + copy_indices
    objects = matches.objects.repeat(image_counts, axis=0)
    single_label = matches.single_label and repeat_images(matches.single_label, image_counts)
    return replace(repeated, images=images, objects=objects, single_label=single_label)


def shift_localization(student, target_aps, seed):
    """Return `student` with the AP50-95 of `target_aps` in each class, by moving the IoUs of its true positives."""
    levels = student.hits.cumprod(axis=1).sum(axis=1)  # the number of IoU thresholds that a detection passes
    rounding = np.random.default_rng(seed).random(len(levels))
    low, high = np.full((2, len(target_aps)), [[-MAX_LEVEL_SHIFT], [MAX_LEVEL_SHIFT]], float)
    for _ in range(BISECTION_STEP_COUNT):
        shifts = (low + high) / 2
        shifted_levels = np.floor(levels + shifts[student.classes] + rounding).clip(min=1) * (levels > 0)
        hits = np.arange(student.hits.shape[1]) < shifted_levels[:, None]
        shifted = replace(student, hits=hits, ignored=None if student.ignored is None else student.ignored & ~hits)
        aps = shifted.compute_average_precision().mean(axis=1)
        low, high = np.where(aps < target_aps, (shifts, high), (low, shifts))
    if abs(np.nanmean(aps - target_aps)) > MAP_TOLERANCE:
        raise ValueError(f"the student cannot reach target_aps={target_aps}: the nearest are {aps}")
    return shifted


def create_population(teacher, student, true_drop, seed):
    """Return the matches of a baseline and of a candidate that loses `true_drop` points of AP50-95 in each class.

    They differ from image to image as the recorded models do. Each image occurs twice, once with the single-label
    matches swapped, which makes recall and precision equal. So the rules of the operating point can only raise
    false rejections, and the mAP rule alone must detect the drop.
    """
    student = shift_localization(student, teacher.compute_average_precision().mean(axis=1) - true_drop / 100, seed)
    return [
        replace(concatenate_matches(own, own), single_label=concatenate_matches(own.single_label, other.single_label))
        for own, other in [(teacher, student), (student, teacher)]
    ]


def compare_on_splits(populations, image_count, split_count, resample_count):
    """Draw `split_count` splits of `image_count` images. Return a comparison by split and by pair of `populations`."""
    population_size = len(populations[0][0].objects)
    probabilities = np.full(population_size, 1 / population_size)
    all_image_counts = np.random.default_rng(0).multinomial(image_count, probabilities, split_count)

    def compare_pair(pair, seed):
        splits = [repeat_images(matches, all_image_counts[seed]) for matches in pair]
        return compare_accuracy(*splits, CONFIDENCE, seed, resample_count)

    return [[compare_pair(pair, seed) for pair in populations] for seed in range(split_count)]


def compute_delivery_rates(comparisons, max_drop):
    """Apply the rules to the result of `compare_on_splits`, with every split as validation against every as test."""
    class_names = [str(index) for index in range(len(comparisons[0][0].classes))]

    def map_comparisons(function):
        return np.array([[function(comparison) for comparison in row] for row in comparisons])

    def accept_all(is_ranked):
        options = {"test_image_count": comparisons[0][0].image_count, "is_ranked": is_ranked}
        return map_comparisons(lambda item: not find_accuracy_violation(item, max_drop, class_names, **options))

    passes_test = map_comparisons(lambda item: judge_test_accuracy(item, max_drop, class_names).verdict != "fail")
    test_pass_rates = passes_test.mean(axis=0)
    is_accepted = accept_all(is_ranked=True)
    best_indices = map_comparisons(lambda item: item.map50_95.drop).argmin(axis=1)
    return DeliveryRates(
        single=(accept_all(is_ranked=False) * test_pass_rates).mean(),
        ranked=(is_accepted * test_pass_rates)[np.arange(len(comparisons)), best_indices].mean(),
        chain=(is_accepted[:, None] & passes_test).any(axis=2).mean(),
    )
