"""The errors against float64 that a timed result may have, by dtype: (loss, gradient)."""

# The loss's relative error, and the gradient's largest absolute error. In 16 bits, the latter comes
# from rounding the gradient.
LOSS_ERRORS = {
    "float32": (1e-6, 5e-6),
    "float64": (1e-6, 5e-6),
    "float16": (1e-6, 5e-4),
    "bfloat16": (1e-6, 4e-3),
}
# The relative errors of the fused joiner's loss and gradients. In 16 bits they are larger, since
# the inputs of the matrix products are rounded too.
JOINT_ERRORS = {
    "float32": (1e-6, 2e-5),
    "float64": (1e-6, 2e-5),
    "float16": (1e-3, 1e-2),
    "bfloat16": (1e-2, 1e-1),
}
