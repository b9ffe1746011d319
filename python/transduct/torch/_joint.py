"""The transducer loss fused with the joiner that makes its logits."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.torch_tensors import dtype_name
from transduct._loss.options import ACTIVATIONS, TOPOLOGIES, check_joiner, check_options
from transduct._runtime.arguments import choice, integers
from transduct.torch._durations import draws_plain_loss
from transduct.torch._joint_ops import joint_forward
from transduct.torch._library import check_tensors
from transduct.torch._reduction import check_reduction, reduce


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
    activation: str = "tanh",
    negative_slope: float = 0.01,
    dropout: float = 0.0,
    training: bool = True,
    reduction: str | None = "mean",
    tolerance: float = 1e-6,
    clamp: float = -1,
    zero_infinity: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Tensor | None = None,
    hat: bool = False,
    durations: Iterable[int] | None = None,
    sigma: float = 0.0,
    omega: float = 0.0,
    scratch_limit: int | None = None,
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
        activation: `tanh`, `relu`, `leaky_relu`, `gelu` (the erf form), `silu`, `sigmoid` or
            `identity`.
        negative_slope: Of `leaky_relu`.
        dropout: The chance that an activation is dropped when `training`. The mask's seed comes
            from PyTorch's generator for the device.
        tolerance: Backward leaves out cells whose logits' gradients have L1 norms that sum to at
            most this share of their utterance's. The loss is exact either way.
        clamp: If positive, bounds each element of the gradient of an utterance's logits.
        durations: With `sigma` and `omega`, makes it `tdt_loss`.
        scratch_limit: The most bytes of scratch, which is all our memory but the gradients and 20
            bytes a cell. A low limit costs speed, and one too low for a batch is an error.

    The other arguments are those of `rnnt_loss`.

    Returns:
        The loss, in float32, or float64 if an input is.

    Raises:
        ValueError, TypeError: For bad input.
    """
    check_reduction(reduction)
    floats = {"encoder_out": encoder_out, "predictor_out": predictor_out, "weight": weight}
    whole = {
        "targets": targets,
        "logit_lengths": logit_lengths,
        "target_lengths": target_lengths,
    }
    check_tensors({**floats, **whole}, {"bias": bias, "windows": windows})
    if durations is None and omega != 0:
        raise ValueError("omega needs durations")
    options = check_options(
        blank,
        clamp=clamp,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
        durations=durations,
        sigma=sigma,
        ignore_durations=draws_plain_loss(omega),
    )
    inputs = (*floats.values(), bias)
    joiner = check_joiner(
        activation,
        negative_slope,
        dropout,
        tolerance,
        scratch_limit,
        training=training,
        product_dtype=_autocast_dtype(inputs),
    )
    seed = torch.randint(2**62, (1,), device=encoder_out.device) if joiner.dropout > 0 else None
    costs, _ = joint_forward(*inputs, *whole.values(), windows, seed, *joiner, *options)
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


class JointRNNTLoss(torch.nn.Module):
    """`joint_rnnt_loss` as a module, which drops activations only in training mode.

    It borrows the model's output layer without registering it, so the model's parameters,
    checkpoints and decoding stay as they are. Under DistributedDataParallel, call it inside the
    forward of the wrapped module that owns the layer, or the layer's gradient is not averaged.

    Args:
        output_layer: A `torch.nn.Linear`, whose `weight` and `bias` are read at each call.
        blank: The blank symbol.
        options: Any other keywords of `joint_rnnt_loss`, but for `training` and `windows`.
    """

    def __init__(self, output_layer: torch.nn.Module, *, blank: int, **options: Any) -> None:
        super().__init__()
        _check_layer(output_layer)
        known = inspect.getfullargspec(joint_rnnt_loss).kwonlyargs
        for name in options:
            if name not in known or name in ("training", "windows"):
                raise TypeError(f"JointRNNTLoss has no option {name}")
        if options.get("durations") is not None:
            options["durations"] = integers(options["durations"], "durations", least=1)
        check_reduction(options.get("reduction"))
        choice(options.get("activation", "tanh"), "activation", ACTIVATIONS)
        choice(options.get("topology", "regular"), "topology", TOPOLOGIES)
        self._borrowed = (output_layer,)  # In a tuple, which a module does not register.
        self._options = {"blank": blank, **options}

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
            **self._options,
        )
