"""The parity check between two runtimes."""

import numpy as np
import pytest

from hrldet_ros import HrldetError
from hrldet_ros.runtime import parity


@pytest.mark.parametrize(("offset", "expected_error"), [(5.0, r"0\.5"), (np.nan, "nan")])
def test_a_failed_check_reports_the_error(offset, expected_error):
    boxes, scores = np.array([[100.0 * row, 0, 10, 10] for row in range(10)]), np.zeros((10, 2))
    shifted_boxes = boxes + np.array([offset, 0, 0, 0])
    error = parity.compute_stage_error([boxes, scores], [shifted_boxes, scores])
    with pytest.raises(HrldetError, match=f"differs from torch by {expected_error}"):
        parity.check_errors([0.0, error], "fp16", "survey")
