"""The loss and its gradient, for any framework's arrays."""

from typing import Any, TypeVar

from transduct import _core
from transduct._arrays.frameworks import framework_of
from transduct._loss.options import check_options

Array = TypeVar("Array")


def real_dtype(logits: _core.View) -> str:
    """The dtype of the loss."""
    return "float64" if logits.dtype == "float64" else "float32"


def rnnt_loss(
    logits: Array,
    targets: Any,
    logit_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    *,
    clamp: float = -1,
    fused_log_softmax: bool = True,
    out: Array | None = None,
    validate: bool = True,
    zero_infinity: bool = False,
    allow_blank_label: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Any = None,
    hat: bool = False,
) -> tuple[Array, Array]:
    """The transducer loss of each utterance, and the gradient of their sum.

    Takes NumPy, PyTorch, CuPy or JAX arrays and answers in kind, on the caller's current stream.
    The results are outside any autograd graph; to train with PyTorch, use `transduct.torch`.

    Args:
        logits: Padded `[B, T, U+1, V]` or packed `[sum of T_b * (U_b+1), V]`, with any strides,
            in float32, float16, bfloat16 or float64. Padding is never read.
        targets: `[B, U]` labels. This and the lengths are int32 or int64, on the host or on the
            logits' device.
        logit_lengths: `[B]` frames.
        target_lengths: `[B]` labels.
        blank: The blank symbol. A negative one counts from the end.
        clamp: If positive, bounds each element of the gradient.
        fused_log_softmax: If false, `logits` are log-probabilities.
        out: Receives the gradient, in float32 or the logits' dtype. It may be `logits` itself.
        validate: If false, a bad length or label makes its utterance NaN instead of raising,
            and nothing waits for a GPU.
        zero_infinity: An utterance with no path costs 0 instead of infinity.
        allow_blank_label: Accepts labels equal to `blank`.
        fastemit_lambda: The label arcs' gradient is multiplied by 1 + this. The loss is unchanged.
        delay_penalty: Adds this times `(T_b - 1) / 2 - t` to every label arc.
        topology: `regular`; `modified`, where a label also takes a frame and there is no final
            blank; or `constrained`: modified, and a label also pays the blank of `(t, u+1)`.
        windows: `[B, U, 2]` integers: the first and the last frame at which each label may be
            emitted. Cells that no allowed path visits count as padding.
        hat: P(blank) is the sigmoid of its logit, and the labels share the rest by softmax.

    Returns:
        The `[B]` loss and the gradient, in float32, or float64 for float64 logits.

    Raises:
        ValueError, TypeError: For bad input, before anything is written.
    """
    framework = framework_of(logits)
    scores = framework.view(logits, "logits")
    integers = framework.integer_views(targets, logit_lengths, target_lengths, windows)
    options = check_options(
        blank,
        clamp=clamp,
        fused_log_softmax=fused_log_softmax,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
    )
    dtype = real_dtype(scores)
    gradient = out
    if gradient is None:
        _core.RnntCall(scores, integers, None, None, options)  # Refuses before memory is taken.
        gradient = framework.empty(scores.shape, dtype)
    written = framework.view(gradient, "out") if out is None else framework.output_view(out, "out")
    call = _core.RnntCall(scores, integers, None, written, options)
    loss = framework.empty(integers[1].shape, dtype)
    workspace = framework.view(framework.empty([call.workspace_size], "uint8"), "workspace")
    call.run(
        workspace,
        framework.view(loss, "loss"),
        None,
        None,
        framework.cuda_stream,
        framework.torch_threads,
    )
    framework.mark_written(out)
    loss, gradient = framework.answer(loss, gradient)
    return loss, gradient if out is None else out
