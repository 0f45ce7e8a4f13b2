"""Each quick path of the default student agrees with its plain twin."""

import math

import pytest
import torch
from torch.nn.functional import normalize, pad

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students import analytic_head as analytic
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.attention import box_losses
from logitbank.pipeline.students.box_gradient import quick_box_losses
from logitbank.pipeline.students.factory import new_student, speed_up
from logitbank.pipeline.students.word_order import whole_sequence, word_pairs
from logitbank.pipeline.students.words import hashed_words

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these are for a CPU")
QUESTIONS = ["Is the hook left of the bag?", "Why?", "Is the bag left of the hook?", "Why?", "Ok"]
FRAMES = torch.tensor([2, 0, 0, 1, 2])


@pytest.mark.parametrize("side", [1, 3, 10])
def test_the_boxes_loss_and_its_gradient(side):
    torch.manual_seed(side)
    scores = (4 * torch.randn(200, 2, side**2)).requires_grad_()
    boxes, weights = torch.rand(200, 2, 2).sort(1).values.flatten(1), torch.rand(200)
    boxes[:3] = torch.tensor([4 * [math.nan], 4 * [0.3], [0.2, 0.1, 0.2, 0.9]])
    found = []
    for losses_of in (quick_box_losses, box_losses):
        losses = losses_of(scores.softmax(2), boxes)
        found.append([losses, *torch.autograd.grad(losses @ weights, scores)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    assert quick_box_losses(scores[:1].softmax(2), boxes[:1]).tolist() == [0]


@pytest.mark.parametrize("frames", [FRAMES, None])
@pytest.mark.parametrize("kind", ["pooling", "pooling-standardised"])
def test_the_pooling_students_training(kind, frames, tmp_path):
    asked, found = Asked(torch.randn(5, 9, 12), QUESTIONS, frames), []
    rows = [Row(tmp_path, "", key, text, text) for key in "ab" for text in QUESTIONS]
    for is_quick in (True, False):
        torch.manual_seed(0)
        student = new_student(StudentSettings(kind=kind, width=16, layers=2), (9, 12), ["a", "b"])
        assert (speed_up(student) if is_quick else student).is_quick == is_quick
        # The questions' codes are kept by the first pass, and must go when a task adds swaps.
        student.represent_frames(asked)
        student.adapt_to_rows(rows)
        assert student.order.swapped.any()
        student.represent_frames(asked)
        state, attention = student.represent_frames(asked)
        loss = student.head(state).square().sum() + attention.square().sum()
        found.append([state, attention, *torch.autograd.grad(loss, [*student.parameters()])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("width", [8, analytic.LAYOUT_WIDTH // 2])
def test_random_features_by_frame_and_question_are_those_of_each_row(width):
    asked = Asked(torch.randn(3, 9, width), QUESTIONS, FRAMES)
    fixed = analytic._projections(3, width, 64, FRAMES.device)
    pieces = hashed_words(QUESTIONS, FRAMES.device)
    words = (fixed.words[pieces] * (pieces > 0)[..., None]).sum((1, 2))
    layout = analytic._contrasts(asked.patches).flatten(1)[:, fixed.shuffle] * fixed.signs
    layout = pad(layout, (0, 2 * analytic.LAYOUT_WIDTH - 3 * width)).view(5, 2, -1).sum(1)
    parts = zip(analytic.SCALES, (words, asked.patches.mean(1), layout), strict=True)
    point = torch.cat([scale * normalize(part) for scale, part in parts], dim=1)
    order = analytic.PAIR_SCALE * word_pairs(pieces[..., 0])
    order += analytic.SEQUENCE_SCALE * whole_sequence(pieces[..., 0])
    angles = point @ fixed.directions + order @ fixed.order_directions + fixed.phases
    torch.testing.assert_close(analytic.random_features(asked, 64), angles.cos() / math.sqrt(32))
