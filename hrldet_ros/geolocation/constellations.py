"""Matching two frames by the pattern of their detections, where the ground has no features."""

import numpy as np

from hrldet_ros.common.arrays import Array

_ANCHOR_COUNT = 8
_MAX_ANCHOR_PAIRS = 80
_HYPOTHESIS_COUNT = 150
_MATCH_GAIN = 4.5  # Log-likelihood ratio of an exact match against two unrelated detections.
_MAX_AMBIGUITY_RATIO = 0.6  # Of the best contradicting hypothesis' score to the best score.


def match_constellations(
    first: Array, second: Array, costs: Array, variances: Array, prior_sigmas: Array
) -> Array:
    """Indices of the candidate pairs that one similarity transform explains. Empty if ambiguous.

    `first`, `second`: (P,) complex positions of each candidate pair's two detections, metres.
    `costs`: (P,) negative log-likelihood of their appearance.
    `variances`: (P,) of their difference under the true transform, per axis.
    `prior_sigmas`: of the translation (metres), the logarithm of the scale, and the rotation.
    """
    no_matches = np.zeros(0, int)
    points, point_indices = np.unique(first, return_inverse=True)
    if len(points) < 2:
        return no_matches
    center = points.mean()
    first, second = first - center, second - center

    # A hypothesis maps two anchors to one candidate each.
    best_qualities = np.full(len(points), np.inf)
    np.minimum.at(best_qualities, point_indices, costs + np.log(variances))
    reliable = np.flatnonzero(best_qualities <= np.median(best_qualities) + 1)
    anchors = reliable[np.linspace(0, len(reliable) - 1, _ANCHOR_COUNT).round().astype(int)]
    pairs = np.flatnonzero(np.isin(point_indices, anchors if len(reliable) > 2 else point_indices))
    distance_costs = np.abs(second - first) ** 2 / (2 * prior_sigmas[0] ** 2)
    pairs = pairs[np.argsort((costs + distance_costs)[pairs])[:_MAX_ANCHOR_PAIRS]]
    starts, ends = (pairs[indices] for indices in np.triu_indices(len(pairs), 1))
    is_valid = (first[starts] != first[ends]) & (second[starts] != second[ends])
    samples = np.column_stack([starts[is_valid], ends[is_valid]])
    if not len(samples):
        return no_matches
    weights = 1 / variances[samples]
    sources, targets = first[samples], second[samples]
    scales, shifts, prior_costs = _fit_transforms(sources, targets, weights, prior_sigmas)
    residuals = np.abs(scales[:, None] * sources + shifts[:, None] - targets) ** 2
    sample_costs = prior_costs + (weights * residuals / 2 + costs[samples]).sum(1)
    selected = np.argsort(sample_costs)[:_HYPOTHESIS_COUNT]
    scales, shifts = scales[selected], shifts[selected]

    for is_last in (False, True):
        residuals = np.abs(scales[:, None] * first + shifts[:, None] - second) ** 2
        gains = np.maximum(_MATCH_GAIN - costs - residuals / (2 * variances), 0)
        if not is_last:
            weights = gains / _MATCH_GAIN / variances
            scales, shifts, prior_costs = _fit_transforms(first, second, weights, prior_sigmas)
    # Each detection of the first frame counts once.
    order = np.argsort(point_indices, kind="stable")
    group_starts = np.searchsorted(point_indices[order], np.arange(len(points)))
    point_gains = np.maximum.reduceat(gains[:, order], group_starts, axis=1)
    scores = point_gains.sum(1) - prior_costs
    best = scores.argmax()
    matches = np.flatnonzero((gains[best] > 0) & (gains[best] == point_gains[best, point_indices]))
    matches = matches[np.argsort(-gains[best, matches])]
    matches = matches[np.unique(second[matches], return_index=True)[1]]
    is_contradicting = (gains[:, matches] > 0).sum(1) < len(matches) / 2
    # In a regular row, missed detections alone make one shift score higher than the next.
    second_score = scores[is_contradicting].max(initial=0)
    min_score = max(second_score / _MAX_AMBIGUITY_RATIO, _MATCH_GAIN)
    return matches if len(matches) >= 2 and scores[best] > min_score else no_matches


def _fit_transforms(
    first: Array, second: Array, weights: Array, prior_sigmas: Array
) -> tuple[Array, Array, Array]:
    """For each row of (H, P) `weights`: the complex scale and shift that map `first` to `second`,
    with the scale regularized by its prior, and the prior's cost."""
    totals = weights.sum(1).clip(1e-9)
    first_means, second_means = ((weights * z).sum(1) / totals for z in (first, second))
    first, second = first - first_means[:, None], second - second_means[:, None]
    spreads = (weights * np.abs(first) ** 2).sum(1)
    products = (weights * first.conj() * (second - first)).sum(1)
    stretches = products.real / (spreads + prior_sigmas[1] ** -2)
    angles = products.imag / (spreads + prior_sigmas[2] ** -2)
    scales = 1 + stretches + 1j * angles
    shifts = second_means - scales * first_means
    deviations = np.column_stack([np.abs(shifts), stretches, angles]) / prior_sigmas
    return scales, shifts, (deviations**2).sum(1) / 2
