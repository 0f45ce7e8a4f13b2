"""Ridge regression."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from logitbank.pipeline.methods.recall_heads import fit_ridge


@pytest.mark.parametrize("few_rows", [True, False])
def test_ridge_regression_agrees_with_scikit_learn(few_rows):
    features, targets = torch.randn(30, 20), torch.randn(30, 3)
    found = fit_ridge(zip(features.split(7), targets.split(7), strict=True), 0.5, few_rows)
    expected = Ridge(0.5, fit_intercept=False).fit(features, targets).coef_.T
    np.testing.assert_allclose(found, expected, atol=1e-4)
