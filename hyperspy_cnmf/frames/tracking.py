"""The rigid drift of each frame, by correlation with the frames before it.

A lattice matches at every period. Scan distortion makes those peaks unequal, so they are compared
band by band. Of those that match about as well as the best, the one nearest to a steady drift is
taken, and only a non-periodic feature can justify a jump.
"""

from functools import partial

import numpy as np
from scipy import ndimage

from .._utils.progress import track_progress
from .._utils.statistics import compute_detection_threshold
from .._utils.threads import map_in_threads
from .._utils.typing import Array
from ..registration.shift_search import correlate_masked
from .mosaic import Template, add_frame, compute_agreement, sample_frame

MIN_OVERLAP = 0.5  # of the area, from one frame to the next
MIN_PEAK_FRACTION = 0.25  # of the highest correlation. Scan distortion lowers no peak further.
MIN_SCORE_RATIO = 0.87  # for a nearer peak to count as equal. Noise and sampling explain that much.
MAX_CANDIDATE_COUNT = 4
MAX_BAND_SHIFT = 2  # pixels
BAND_HEIGHT = 12  # rows
VELOCITY_FRAME_COUNT = 6
TEMPLATE_DECAY = 0.8  # per frame, so that the template follows a specimen that changes


def track_drift(frames: Array, valid: Array) -> Array:
    """(frames, 2) offsets (dy, dx) from the first, of `frames` (frames, rows, columns, maps)."""
    positions = np.zeros((len(frames), 2))
    # The sums follow the drift in whole pixels, so they always overlap the next frame.
    sums = np.zeros((*frames.shape[1:3], frames.shape[3] + 1), np.float32)
    origin = np.zeros(2)
    position = np.zeros(2)
    for index in track_progress("Tracking drift", range(len(frames))):
        if valid[index].any() and (template := Template.from_sums(sums)).is_known.any():
            steps = np.diff(positions[max(index - VELOCITY_FRAME_COUNT, 0) : index], axis=0)
            predicted = position - origin + (np.median(steps, 0) if len(steps) else 0)
            offset = _find_offset(template, frames[index], valid[index], predicted)
            position = position if offset is None else origin + offset
        positions[index] = position
        whole_step = np.round(position - origin)
        origin = origin + whole_step
        sums = ndimage.shift(sums, (*-whole_step, 0), order=0) * np.float32(TEMPLATE_DECAY)
        add_frame(frames[index], valid[index], np.tile(position - origin, (len(sums), 1)), sums)
    return positions


def _find_offset(template: Template, frame: Array, valid: Array, predicted: Array) -> Array | None:
    """The offset of `frame` on `template`, or None if no match is significant."""
    # Unless the weaker maps count as much, one sublattice would match another of similar intensity.
    scales = 1 / np.maximum(frame[valid].std(0), 1)
    reference, moving = (np.moveaxis(maps * scales, -1, 0) for maps in (template.maps, frame))
    candidates = correlate_masked(reference, template.is_known, moving, valid)
    overlaps = candidates.overlaps / max(candidates.overlaps.max(), 1)
    correlations = np.where(overlaps >= MIN_OVERLAP, candidates.correlations, -1)
    # A smaller overlap spans less scan distortion, and would correlate better for that alone.
    scores = correlations * np.sqrt(abs(overlaps))
    best_offset = candidates.find_peak(scores)[0]
    matched = sample_frame(template.maps, np.tile(best_offset, (len(frame), 1)), frame.shape[1])
    if compute_agreement(matched, frame * valid[..., None])[1] < compute_detection_threshold(
        int(valid.sum())
    ):
        return None
    is_peak = (scores == ndimage.maximum_filter(scores, 3)) & (overlaps >= MIN_OVERLAP)
    is_peak &= scores >= MIN_PEAK_FRACTION * scores.max()
    distances = np.linalg.norm(np.moveaxis(candidates.shifts, 0, -1) - predicted, axis=-1)
    distances[~is_peak] = np.inf
    offsets = [
        candidates.find_peak(np.where(distances == distance, scores, -np.inf))[0]
        for distance in np.sort(distances[is_peak])[:MAX_CANDIDATE_COUNT]
    ]
    if len(offsets) < 2:
        return best_offset
    if not any(np.array_equal(offset, best_offset) for offset in offsets):
        offsets.append(best_offset)
    images = template.maps * scales, frame * scales * valid[..., None]
    band_scores = np.array(map_in_threads(partial(_correlate_bands, *images), offsets))
    return offsets[np.argmax(band_scores >= MIN_SCORE_RATIO * band_scores.max())]


def _correlate_bands(template: Array, frame: Array, offset: Array) -> float:
    """The correlation near `offset`, if each band of rows may move by up to `MAX_BAND_SHIFT`."""
    row_count, column_count = frame.shape[:2]
    offsets = np.tile(offset - MAX_BAND_SHIFT, (row_count + 2 * MAX_BAND_SHIFT, 1))
    padded = sample_frame(
        template - template.mean((0, 1)), offsets, column_count + 2 * MAX_BAND_SHIFT
    )
    frame = frame - frame.mean((0, 1))
    sums = []
    for dy, dx in np.ndindex(2 * MAX_BAND_SHIFT + 1, 2 * MAX_BAND_SHIFT + 1):
        maps = padded[dy : dy + row_count, dx : dx + column_count]
        sums.append([np.einsum("yxk,yxk->y", maps, other) for other in (frame, maps)])
    by_row = np.array(sums, float)
    best = ndimage.uniform_filter1d(by_row[:, 0], BAND_HEIGHT).argmax(0)
    cross, power = by_row[best, :, np.arange(row_count)].sum(0)
    # The norm of the whole frame penalises a small overlap.
    return float(cross / (np.sqrt(power) * np.linalg.norm(frame) or 1))
