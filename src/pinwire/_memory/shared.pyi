from typing import final

import numpy as np
from numpy.typing import NDArray

LARGEST: int

@final
class Holder: ...

def allocate(nbytes: int) -> NDArray[np.uint8]: ...
def find(place: int) -> tuple[int, int] | None: ...
