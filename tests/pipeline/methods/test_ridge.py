"""Ridge regression, and the main directions that it keeps in place of its rows."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from logitbank.pipeline.methods import recall_heads
from logitbank.pipeline.methods.recall_heads import fit_ridge
from logitbank.pipeline.students.analytic_head import as_probabilities


@pytest.mark.parametrize("few_rows", [True, False])
def test_ridge_regression_agrees_with_scikit_learn(few_rows, monkeypatch):
    monkeypatch.setattr(recall_heads, "FITTED_AT_ONCE", 8)
    features, targets = torch.randn(30, 20), torch.randn(30, 3)
    sizes = [0, 7, 9, 14]
    batches = zip(features.split(sizes), targets.split(sizes), strict=True)
    found, _ = fit_ridge(batches, 0.5, few_rows)
    expected = Ridge(0.5, fit_intercept=False).fit(features, targets).coef_.T
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("few_rows", [True, False])
def test_the_directions_of_several_rows_are_kept_and_that_of_one_row_is_not(few_rows):
    features = torch.eye(6)[[0, 0, 0, 0, 0, 1, 1, 1, 2]]
    _, directions = fit_ridge([(features, torch.ones(9, 1))], 1.5, few_rows)
    expected = torch.tensor([5.0, 3, 0, 0, 0, 0]).diag()
    assert len(directions) == 2
    torch.testing.assert_close(directions.T @ directions, expected, atol=1e-4, rtol=0)


def test_scores_become_the_nearest_probabilities():
    scores = torch.tensor([[0.7, 0.1, 0.2], [1.0, -0.3, 0.4], [0.1, 0.1, 0.1], [0.0, 3.0, 1.0]])
    expected = [[0.7, 0.1, 0.2], [0.8, 0, 0.2], 3 * [1 / 3], [0, 1, 0]]
    np.testing.assert_allclose(as_probabilities(scores), expected, atol=1e-6)
