"""The types that attributes default to."""

import numpy as np

FLOAT32, INT32, INT64, UINT64 = map(np.dtype, ["float32", "int32", "int64", "uint64"])
