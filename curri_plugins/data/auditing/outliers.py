"""Finding the scores that `reward_scale="auto"` treats as outliers."""

import statistics
from array import array
from collections.abc import Sequence

import numpy as np

from curri_plugins.data.auditing.findings import Finding
from curri_plugins.plugins.protocols import Example
from curri_plugins.sampling.scale import outlier_threshold, standard_deviation


def find_outlying_scores(examples: Sequence[Example]) -> Finding:
    """Names the score that is furthest from the others, in each prompt whose scores are unusually far apart."""
    deviations = array("d")
    all_scores = array("d")
    for example in examples:
        deviations.append(standard_deviation(example.scores or ()))
        all_scores.extend(example.scores or ())
    finding = Finding()
    outliers = np.flatnonzero(np.asarray(deviations) > outlier_threshold(deviations)).tolist()
    median = float(np.median(all_scores)) if outliers else 0.0
    for number in outliers:
        example = examples[number]
        scores = example.scores or ()
        # The median of the whole file decides between the two scores of a pair.
        centre = statistics.median([*scores, median])
        index = int(np.abs(np.subtract(scores, centre)).argmax())
        cell = ("score_chosen", "score_rejected")[index] if example.is_pair else "the score"
        finding.add(example, [index], f"{cell} is {scores[index]:g}, and the median score is {median:g}")
    return finding
