"""What a task's images look like, as a Gaussian over their mean patches. It holds no image."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
# The Gaussian has its own variance along this many main directions, and one along all others.
DIRECTIONS = 16
# With more directions than one for this many images, a direction could be a single image.
IMAGES_A_DIRECTION = 10
LEAST_VARIANCE = 1e-6


@dataclass(frozen=True)
class KnownImages:
    centre: Floats
    directions: Floats  # directions × features
    variances: Floats  # along each direction, and last along all the others
    limit: float = 1.0  # the distance beyond which an image is unlike these

    @classmethod
    def of(cls, mean_patches: Floats) -> Self:
        points = _unit(mean_patches)
        (images, width), centre = points.shape, points.mean(0)
        _, lengths, directions = np.linalg.svd(points - centre, full_matrices=False)
        count = min(DIRECTIONS, images // IMAGES_A_DIRECTION, width // 2)
        variances = lengths**2 / images
        rest = max(variances[count:].sum() / (width - count), LEAST_VARIANCE)
        return cls(centre, directions[:count], np.append(variances[:count].clip(rest), rest))

    def distances(self, mean_patches: Floats) -> Floats:
        """Each image's Mahalanobis distance, scaled so that the task's own have about 1."""
        offsets = _unit(mean_patches) - self.centre
        along = offsets @ self.directions.T
        beside = np.square(offsets - along @ self.directions).sum(1, keepdims=True)
        return np.sqrt((np.hstack([along**2, beside]) / self.variances).sum(1) / len(self.centre))

    @property
    def record(self) -> dict[str, Any]:
        """It as a JSON object, rounded so that machines agree on it."""
        # A direction's sign is arbitrary.
        signed = self.directions * np.where(self.directions.sum(1, keepdims=True) < 0, -1, 1)
        vectors = np.vstack([self.centre, signed]).astype("<f2")
        return {
            "vectors": base64.b64encode(vectors.tobytes()).decode(),
            "variances": [float(f"{variance:.4g}") for variance in self.variances],
            "limit": round(self.limit, 3),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        variances = np.array(record["variances"])
        flat = np.frombuffer(base64.b64decode(record["vectors"]), "<f2").astype(float)
        vectors = flat.reshape(len(variances), -1)
        return cls(vectors[0], vectors[1:], variances, record["limit"])


def _unit(vectors: Floats) -> Floats:
    vectors = np.asarray(vectors, float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
