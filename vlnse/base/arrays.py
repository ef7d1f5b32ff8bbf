"""Array types, and the letters that shapes use throughout the project.

B episodes in a batch, M members, C candidates, D width of a view's features, H hidden width,
L tokens of an instruction, N packed rows, V viewpoints. Angles are radians and distances metres.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
