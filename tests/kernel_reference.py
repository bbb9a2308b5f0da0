"""What each kernel computes, in float64."""

from strata.measure.reference.formulas import attention, rms_norm, rotated, rounded_to_int8, swiglu

__all__ = ["attention", "rms_norm", "rotated", "rounded_to_int8", "swiglu"]
