"""The loss of stored logits and its gradient, for any framework's arrays, without autograd."""

from typing import TYPE_CHECKING, Any, TypeVar, cast

from transduct import _core
from transduct._arrays.choice import framework_of
from transduct._loss.keywords import Keywords
from transduct._loss.options import PlainLossOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KEYWORDS = Keywords("rnnt_loss", PlainLossOptions)

Array = TypeVar("Array")


def real_dtype(logits: _core.View) -> str:
    """The dtype of the loss."""
    return "float64" if logits.dtype == "float64" else "float32"


@_KEYWORDS.documented
def rnnt_loss(
    logits: Array,
    targets: Any,
    logit_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    *,
    out: Array | None = None,
    windows: Any = None,
    **options: "Unpack[PlainLossOptions]",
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
        out: Receives the gradient, in float32 or the logits' dtype. It may be `logits` itself,
            but not a JAX array or a read-only one.
        windows: `[B, U, 2]` integers: the first and the last frame at which each label may be
            emitted. Cells that no allowed path visits count as padding.

    Returns:
        The `[B]` loss and the gradient, in float32, or float64 for float64 logits.

    Raises:
        ValueError, TypeError: For bad input, before anything is written.
    """
    framework = framework_of(logits)
    if framework.needs_torch_operators(logits):
        from transduct._loss.tiled.lattices import loss_and_gradient

        given = {
            "targets": targets,
            "logit_lengths": logit_lengths,
            "target_lengths": target_lengths,
            "windows": windows,
        }
        found = loss_and_gradient(_KEYWORDS.check(options, blank), cast(Any, logits), given, out)
        return cast("tuple[Array, Array]", found)
    scores = framework.view(logits, "logits")
    integers = framework.integer_views(targets, logit_lengths, target_lengths, windows)
    checked = _KEYWORDS.check(options, blank)
    execution, dtype = framework.execution(), real_dtype(scores)
    if out is None:
        _core.RnntCall(scores, integers, checked, execution)  # Check the call before allocating.
        gradient = framework.empty(scores.shape, dtype)
        written = framework.view(gradient, "out")
    else:
        gradient, written = out, framework.output_view(out, "out")
    call = _core.RnntCall(scores, integers, checked, execution, gradient=written)
    loss = framework.empty([integers.batch], dtype)
    workspace = framework.view(framework.empty([call.workspace_size], "uint8"), "workspace")
    call.run(workspace, loss=framework.view(loss, "loss"))
    framework.mark_written(out)
    loss, gradient = framework.answer(loss, gradient)
    return loss, gradient if out is None else out
