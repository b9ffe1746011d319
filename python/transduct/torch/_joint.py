"""The transducer loss fused with the joiner that makes its logits.

`joint_rnnt_loss` checks the arguments and chooses an implementation: our C++ kernels
(`_joint_ops.py`) or, on a device that has none, PyTorch's operators (`_tiled/joint.py`).
`JointRNNTLoss` takes a layer in place of its weight and bias. It runs the loss inside that layer's
hooks (`_output_layer.py`), and notices if the model replaces the layer (`_borrowed_layer.py`).
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from transduct._arrays.route import uses_torch_operators
from transduct._arrays.torch_tensors import dtype_name
from transduct._loss.keywords import Options
from transduct._loss.options import FusedLossOptions
from transduct._models.joiner import check_plain_linear
from transduct.torch._borrowed_layer import BorrowedLayer
from transduct.torch._data_parallel import with_averaging_check
from transduct.torch._durations import draws_plain_loss
from transduct.torch._joint_ops import joint_forward
from transduct.torch._keywords import TorchKeywords
from transduct.torch._module import LossModule, refuse_scripted_call, with_options_of
from transduct.torch._output_layer import as_forward_of
from transduct.torch._reduction import check_reduction, reduce
from transduct.torch._tensors import check_tensors, may_be_differentiated
from transduct.torch._tiled.joint import tiled_costs

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KEYWORDS = TorchKeywords("joint_rnnt_loss", FusedLossOptions)
_SEEDS = 2**62  # Dropout's seed is drawn below this bound, which all of PyTorch's generators allow.


@_KEYWORDS.documented
def joint_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    training: bool = True,
    reduction: str | None = "mean",
    windows: Tensor | None = None,
    omega: float = 0.0,
    **options: "Unpack[FusedLossOptions]",
) -> Tensor:
    """The loss of `linear(dropout(activation(encoder_out[b, t] + predictor_out[b, u])))`.

    Neither the activations nor the logits ever exist beyond a tile. The four float inputs may have
    any strides and mixed dtypes; products run in autocast's dtype, or else in the widest of theirs.
    They may be computed tensors, and a gradient that nothing needs is not computed.

    Args:
        encoder_out: `[B, T, H]`. Its padding, like the next one's, is never used.
        predictor_out: `[B, U+1, H]`.
        weight: `[V, H]`, of the output layer.
        bias: `[V]`, or None.
        blank: The blank symbol. A negative one counts from the end.
        training: If false, nothing is dropped. If true, the seed of dropout's mask comes from
            PyTorch's generator for the device, so checkpointing sees the same mask and each replay
            of a CUDA graph a fresh one. A seed gives the same mask on every device. The
            activations that are kept are scaled by `1 / (1 - dropout)`.
        omega: With `durations`, as for `tdt_loss`.

    The other arguments are those of `rnnt_loss`.

    Returns:
        The loss, in float32, or float64 if an input is.

    Raises:
        ValueError, TypeError: For bad input.
    """
    check_reduction(reduction)
    is_plain = draws_plain_loss(omega, options.get("durations"))
    inputs = (encoder_out, predictor_out, weight, bias)
    checked = _KEYWORDS.check(options, blank, ignore_durations=is_plain)
    checked, tensors = joint_arguments(
        checked, inputs, targets, logit_lengths, target_lengths, windows, training
    )
    if bias is not None and not weight.requires_grad:
        tensors["bias"] = with_averaging_check(bias)
    else:
        tensors["weight"] = with_averaging_check(weight)
    if uses_torch_operators(encoder_out):
        costs = tiled_costs(checked, **tensors)
    else:
        costs, _ = joint_forward(checked, **tensors, for_backward=may_be_differentiated(*inputs))
    return reduce(costs, target_lengths, reduction)


def joint_arguments(
    options: Options,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    windows: Tensor | None,
    training: bool,
) -> tuple[Options, dict[str, Tensor | None]]:
    """Check the tensors of a fused call, and return its final options and its tensors by name.

    The options gain autocast's dtype, and lose dropout unless `training`. The tensors gain `seed`,
    from which dropout's mask is made.
    """
    encoder_out, predictor_out, weight, bias = inputs
    tensors = {
        "encoder_out": encoder_out,
        "predictor_out": predictor_out,
        "weight": weight,
        "targets": targets,
        "logit_lengths": logit_lengths,
        "target_lengths": target_lengths,
    }
    optional = {"bias": bias, "windows": windows}
    check_tensors(tensors, optional)
    dropout = options["dropout"] if training else 0.0
    seed = torch.randint(_SEEDS, (1,), device=encoder_out.device) if dropout > 0 else None
    return (
        {**options, "dropout": dropout, "product_dtype": _autocast_dtype(inputs)},
        {**tensors, **optional, "seed": seed},
    )


def _autocast_dtype(inputs: tuple[Any, ...]) -> str:
    """The name of autocast's dtype, or "" if autocast is off or an input is float64."""
    device = inputs[0].device.type
    # PyTorch 2.9 can't compile `is_autocast_available`. It is skipped for the CPU and CUDA, where
    # the loss must compile without a graph break.
    has_autocast = device in ("cpu", "cuda") or (
        device != "meta" and torch.amp.is_autocast_available(device)
    )
    if (
        not has_autocast
        or not torch.is_autocast_enabled(device)
        or any(x is not None and x.dtype == torch.float64 for x in inputs)
    ):
        return ""
    return dtype_name(torch.get_autocast_dtype(device))


@with_options_of(joint_rnnt_loss)
class JointRNNTLoss(LossModule):
    """`joint_rnnt_loss` as a module, which drops activations only in training mode.

    Give the model's output layer to each call, as `output_layer=`, or once to the constructor. It
    is borrowed, not registered, so the model's parameters, checkpoints and decoding stay as they
    are. Once the model has replaced the constructor's layer, a call that needs it is an error.
    The loss runs as that layer's forward, so whatever prepares its weight does so: FSDP,
    offloading, weight norm, pruning. Under DistributedDataParallel and FSDP, call it inside the
    forward of the wrapped module that owns the layer.

    Args:
        output_layer: A `torch.nn.Linear`, for the calls that are given none.
        blank: The blank symbol.
        options: Any other keywords of `joint_rnnt_loss`, but for `training` and `windows`. Each
            is an attribute, which is read at every call.
    """

    __jit_unused_properties__ = ("output_layer",)

    def __init__(
        self, output_layer: torch.nn.Module | None = None, *, blank: int, **options: Any
    ) -> None:
        super().__init__()
        self.__setattr__("output_layer", output_layer)
        self._set_options({"blank": blank, **options})

    @property
    def output_layer(self) -> torch.nn.Module | None:
        """The layer for the calls that are given none. It may be assigned."""
        return None if self._borrowed is None else self._borrowed.layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "output_layer":
            super().__setattr__(name, value)
            return
        if value is not None:
            check_plain_linear(value)
        self._borrowed: BorrowedLayer | None = None if value is None else BorrowedLayer(value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        is_usable = self._borrowed is not None and not self._borrowed.is_replaced
        return {**state, "_borrowed": (self.output_layer if is_usable else None,)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled the options in one dict.
        attributes = {name: value for name, value in state.items() if name != "_options"}
        attributes.update(state.get("_options", {}))
        (layer,) = state["_borrowed"]
        attributes["_borrowed"] = None if layer is None else BorrowedLayer(layer)
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
        output_layer: Any = None,
    ) -> Tensor:
        """The loss of a batch. `output_layer` is a `torch.nn.Linear`; by default the module's."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            refuse_scripted_call()
            return encoder_out
        else:  # TorchScript compiles only the branch that it takes.
            integers = targets, logit_lengths, target_lengths
            return self._loss(output_layer, encoder_out, predictor_out, *integers, windows)

    def _own_layer(self) -> torch.nn.Module:
        if self._borrowed is None:
            raise TypeError("JointRNNTLoss needs an output_layer, in the call or the constructor")
        layer = self._borrowed.layer
        if layer is None or self._borrowed.is_replaced:
            raise RuntimeError(
                "the output_layer of this JointRNNTLoss has been replaced in its model, or removed "
                "from it. Pass the model's layer to each call, as output_layer=, or assign it to "
                "the criterion's output_layer"
            )
        return layer

    def _loss(
        self,
        output_layer: torch.nn.Module | None,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None,
    ) -> Tensor:
        layer = self._own_layer() if output_layer is None else output_layer
        check_plain_linear(layer)
        options = self._get_options()
        reduction = options.pop("reduction")
        check_reduction(reduction)

        def costs(encoded: Tensor, weight: Tensor, bias: "Tensor | None") -> Tensor:
            predicted = predictor_out
            if encoded is not encoder_out:  # A hook may have moved or cast the layer's input.
                predicted = predictor_out.to(
                    encoded.device,
                    predictor_out.dtype if encoded.dtype == encoder_out.dtype else encoded.dtype,
                )
            return joint_rnnt_loss(
                encoded,
                predicted,
                weight,
                bias,
                targets,
                logit_lengths,
                target_lengths,
                training=self.training,
                reduction="none",
                windows=windows,
                **options,
            )

        return reduce(
            as_forward_of(layer, encoder_out, predictor_out, costs), target_lengths, reduction
        )
