"""What the kernels must compute, in float64 NumPy. It shares no arithmetic and no layout with them."""
