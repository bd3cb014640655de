"""Array types, and the axis letters used in every shape comment.

B: batch of environments or samples    T: observed frames, oldest first    H: steps in an action chunk
S: state values    A: action values    P: simulator-state values    F: features    N: candidates
"""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Pixels = NDArray[np.uint8]
"""RGB, with axes (..., height, width, 3)."""
