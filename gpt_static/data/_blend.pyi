from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Rota:
    def __init__(self, weights: Sequence[int]) -> None: ...
    def locate(self, samples: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
