"""spconv's settings. Programs may assign any of them; only SAVED_WEIGHT_LAYOUT has an effect."""

import os as _os

__all__ = [
    "ALL_WEIGHT_IS_KRSC",
    "FILTER_HWIO",
    "SAVED_WEIGHT_LAYOUT",
    "SPCONV_ALLOW_TF32",
    "SPCONV_DO_SORT",
    "SPCONV_FX_TRACE_MODE",
    "SPCONV_USE_DIRECT_TABLE",
]

# The axis order of the weights in checkpoints: "KRSC" (the default) is [out, *kernel, in],
# "RSKC" is [*kernel, out, in] and "RSCK" is [*kernel, in, out]. The last is spconv 1's, and
# also makes submanifold layers share their neighbours by `indice_key` as that version did.
SAVED_WEIGHT_LAYOUT = _os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = _os.environ.get("SPCONV_FX_TRACE_MODE") == "1"
SPCONV_USE_DIRECT_TABLE = True
