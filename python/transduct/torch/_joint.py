"""The transducer loss fused with the joiner that makes its logits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from transduct._arrays.torch_tensors import dtype_name
from transduct._loss.keywords import Keywords
from transduct._loss.options import FusedLossOptions
from transduct.torch._durations import draws_plain_loss
from transduct.torch._joint_ops import joint_forward
from transduct.torch._module import LossModule, with_options_of
from transduct.torch._reduction import check_reduction, reduce
from transduct.torch._tensors import check_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KEYWORDS = Keywords("joint_rnnt_loss", FusedLossOptions)
_SEEDS = 2**62  # Dropout's seed is drawn below this, which every generator of PyTorch can do.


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

    Args:
        encoder_out: `[B, T, H]`. Its padding, like the next one's, is never used.
        predictor_out: `[B, U+1, H]`.
        weight: `[V, H]`, of the output layer.
        bias: `[V]`, or None.
        blank: The blank symbol. A negative one counts from the end.
        training: If false, nothing is dropped. If true, the seed of dropout's mask comes from
            PyTorch's generator for the device.
        omega: With `durations`, as for `tdt_loss`.

    The other arguments are those of `rnnt_loss`.

    Returns:
        The loss, in float32, or float64 if an input is.

    Raises:
        ValueError, TypeError: For bad input.
    """
    check_reduction(reduction)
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
    if options.get("durations") is None and omega != 0:
        raise ValueError("omega needs durations")
    checked = _KEYWORDS.check(
        options,
        blank,
        ignore_durations=draws_plain_loss(omega),
        product_dtype=_autocast_dtype((encoder_out, predictor_out, weight, bias)),
    )
    if not training:
        checked["dropout"] = 0.0
    seed = None
    if checked["dropout"] > 0:
        seed = torch.randint(_SEEDS, (1,), device=encoder_out.device)
    costs, _ = joint_forward(checked, **tensors, **optional, seed=seed)
    return reduce(costs, target_lengths, reduction)


def _autocast_dtype(inputs: tuple[Any, ...]) -> str:
    """Empty where autocast is off, or would leave a float64 product alone."""
    device = inputs[0].device.type
    if (
        device not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(device)
        or any(x is not None and x.dtype == torch.float64 for x in inputs)
    ):
        return ""
    return dtype_name(torch.get_autocast_dtype(device))


def _check_layer(layer: Any) -> None:
    """Only a layer that is no more than its `weight` and `bias` can stand for them."""
    if isinstance(layer, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            "output_layer is a DistributedDataParallel, which averages its gradients only if the "
            "loss is computed inside its forward: wrap a module that holds the layer and the loss"
        )
    if getattr(type(layer), "forward", None) is not torch.nn.Linear.forward:
        raise TypeError(
            f"output_layer must be a torch.nn.Linear, but {type(layer).__name__} has another "
            "forward. If that is affine, pass its weight and bias to joint_rnnt_loss"
        )


@with_options_of(joint_rnnt_loss)
class JointRNNTLoss(LossModule):
    """`joint_rnnt_loss` as a module, which drops activations only in training mode.

    It borrows the model's output layer without registering it, so the model's parameters,
    checkpoints and decoding stay as they are. Under DistributedDataParallel, call it inside the
    forward of the wrapped module that owns the layer, or the layer's gradient is not averaged.

    Args:
        output_layer: A `torch.nn.Linear`, whose `weight` and `bias` are read at each call.
        blank: The blank symbol.
        options: Any other keywords of `joint_rnnt_loss`, but for `training` and `windows`. Each
            is an attribute, which is read at every call.
    """

    def __init__(self, output_layer: torch.nn.Module, *, blank: int, **options: Any) -> None:
        super().__init__()
        _check_layer(output_layer)
        self._borrowed = (output_layer,)  # In a tuple, which a module does not register.
        self._set_options({"blank": blank, **options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled the options in one dict.
        attributes = {name: value for name, value in state.items() if name != "_options"}
        attributes.update(state.get("_options", {}))
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch."""
        layer: Any = self._borrowed[0]
        if layer._forward_pre_hooks:  # weight_norm, spectral_norm and prune make `weight` in one.
            layer(layer.weight.new_empty(0, layer.in_features))
        return joint_rnnt_loss(
            encoder_out,
            predictor_out,
            layer.weight,
            layer.bias,
            targets,
            logit_lengths,
            target_lengths,
            training=self.training,
            windows=windows,
            **self._get_options(),
        )
