import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scenetag.pipeline.records import Detection
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.objects.detector import Detector
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.objects.head import COARSE_CHANNELS, REDUCED_CHANNELS, Heads
from scenetag.workers.models.objects.merge import MAX_DISTANCE, SCORE_POWER, compute_match_distance, merge_greedily
from scenetag.workers.models.objects.network import convert_to_arrays, load_heads, select_best_windows
from scenetag.workers.models.objects.voting import find_candidates
from scenetag.workers.models.objects.windows import POOL, compute_window_layout


def make_random_cells(side):
    return torch.randn(2, REDUCED_CHANNELS + COARSE_CHANNELS, side, side)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def shipped_model():
    return ObjectModelDirectory.load_selected(Settings())


@pytest.mark.parametrize("side", [7, 12, 24])
def test_fine_stride_equals_interleaved_pooling_at_each_offset(shipped_model, side):
    cells, (_, heads) = make_random_cells(side), load_heads(shipped_model)
    one_pass = heads(cells)
    interleaved = [torch.full_like(output, torch.nan) for output in one_pass]
    for row_offset, column_offset in itertools.product(range(POOL), repeat=2):
        for fine, coarse in zip(interleaved, heads(cells, (row_offset, column_offset)), strict=True):
            fine[:, :, row_offset::POOL, column_offset::POOL] = coarse
    torch.testing.assert_close(list(one_pass), interleaved, atol=1e-3, rtol=1e-4)


def test_concatenated_members_match_individual_outputs():
    members, cells = [Heads(1, 5) for _ in range(3)], make_random_cells(6)
    expected = [torch.cat(outputs, dim=1) for outputs in zip(*(member(cells) for member in members), strict=True)]
    torch.testing.assert_close(list(Heads.concatenate_members(members)(cells)), expected, atol=1e-4, rtol=1e-4)


def test_shipped_model_has_seven_distinct_members_80_classes_and_multiple_scales(shipped_model):
    stems = load_heads(shipped_model)[1].stem.weight.reshape(7, -1)
    assert (torch.corrcoef(stems) - torch.eye(7)).abs().max() < 0.2
    assert len(set(shipped_model.description["classes"])) == 80
    assert len(shipped_model.description["scales"]) > 1


def test_vote_count_equals_members_that_detect_the_object(shipped_model):
    heads = Heads(7, 1).requires_grad_(False)
    for weights in heads.parameters():
        weights.zero_()
    heads.classifier.bias.copy_(torch.tensor([3.0] * 5 + [-9.0] * 2))
    heads.regressor.bias.fill_(4)  # Every window's box covers the whole photo.
    best_windows = convert_to_arrays(select_best_windows([heads(make_random_cells(side)) for side in (6, 5, 3)]))
    candidates = find_candidates(best_windows, compute_window_layout([96, 80, 48]))
    detections = Detector(shipped_model).score_candidates(candidates, 2, min_score=0)
    assert [[detection.votes for detection in photo] for photo in detections] == [[5], [5]]
    # At 48 px even the whole photo is below the minimum object size.
    assert candidates.evidence == pytest.approx((25 + 16) * candidates.peaks)


def test_member_votes_only_from_windows_of_its_own_pooling_offset(shipped_model):
    def count_votes(windows):
        edges = np.tile(np.float32([-1, -1, 1, 1]), (7, len(windows), 1))
        outputs = np.array(windows), np.zeros(len(windows), int), np.full((7, len(windows)), 2, np.float32), edges
        ((detection,),) = Detector(shipped_model).detect([outputs])
        return detection.votes

    # The largest scale has 23 windows in a row, and the seven members share four offsets.
    assert [count_votes(windows) for windows in ([0], [0, 2], [24], [0, 1], [0, 1, 23, 24])] == [2, 2, 1, 4, 7]


def test_detections_are_independent_of_other_photos_in_batch(shipped_model):
    rng, detector = np.random.default_rng(0), Detector(shipped_model)

    def make_best_windows(mean_logit):
        edges = (rng.uniform(0.1, 0.3, (7, 300, 4)) * [-1, -1, 1, 1]).astype(np.float32)
        logits = rng.normal(mean_logit, 1, (7, 300)).astype(np.float32)
        return rng.integers(500, size=300), rng.integers(3, size=300), logits, edges

    photos = [
        make_best_windows(0),
        make_best_windows(-30),
        make_best_windows(1),
        make_best_windows(-1),
        make_best_windows(-30),
    ]
    batch_detections = detector.detect(photos, min_score=0)
    assert [bool(detections) for detections in batch_detections] == [True, False, True, True, False]
    assert batch_detections == [detector.detect([photo], min_score=0)[0] for photo in photos]


def test_tags_exclude_overlaps_minority_votes_thin_classes_and_low_scoring_animals(shipped_model):
    first_box, second_box, thin_class = (
        (0.1, 0.1, 0.5, 0.5),
        (0.6, 0.6, 0.9, 0.9),
        shipped_model.description["thin_classes"][0],
    )
    detections = [
        Detection("cat", 0.9, 7, *first_box),
        Detection("dog", 0.8, 7, *first_box),
        Detection("couch", 0.7, 7, 0, 0, 1, 1),
        Detection(thin_class, 0.7, 7, *second_box),
        Detection("cup", 0.6, 3, 0, 0.8, 0.1, 0.9),
        Detection("bird", 0.5, 7, 0.8, 0, 0.9, 0.1),
    ]
    assert Detector(shipped_model).derive_tags(detections) == {"cat": 0.9, "couch": 0.7}
    assert Detector(shipped_model).derive_tags([]) == {}


def test_merge_averages_close_boxes_and_keeps_small_concentric_box():
    boxes = np.array([[0.1, 0.1, 0.5, 0.5], [0.14, 0.1, 0.54, 0.5], [0.27, 0.25, 0.37, 0.35], [0.6, 0.6, 0.9, 0.9]])
    cluster_ids, merged = merge_greedily(boxes.T, np.ones(4), np.zeros(4))
    assert cluster_ids.tolist() == [0, 0, 2, 3]
    assert merged[:, 0] == pytest.approx([0.12, 0.1, 0.52, 0.5])
    assert merge_greedily(boxes.T, np.ones(4), np.arange(4))[0].tolist() == [0, 1, 2, 3]


@given(
    st.lists(
        st.tuples(*[st.floats(0, 0.3)] * 2, *[st.floats(0.1, 0.6)] * 2, st.floats(0.05, 1)), min_size=1, max_size=25
    )
)
def test_merge_assigns_every_window_and_leaves_no_close_pair(rows):
    rows = np.array(rows)
    boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
    cluster_ids, merged = merge_greedily(boxes.T, rows[:, 4], np.zeros(len(rows)))
    assert (cluster_ids[cluster_ids] == cluster_ids).all()
    for representative in set(cluster_ids):
        in_cluster = cluster_ids == representative
        assert merged[:, representative] == pytest.approx(
            np.average(boxes[in_cluster], axis=0, weights=rows[in_cluster, 4] ** SCORE_POWER)
        )
    for first, second in itertools.combinations(set(cluster_ids), 2):
        assert compute_match_distance(merged[:, first], merged[:, second]) > MAX_DISTANCE
