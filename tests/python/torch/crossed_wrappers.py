"""What wraps a loss in one process. Each turns a model into a function like `step` of a batch."""

import copy
import pickle
from functools import partial

import lightning
import torch
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from crossed_models import BATCHES, step, take_gradients, upstream_of, weighted


def eager(model):
    return partial(step, model)


def checkpointed(model, reentrant):
    def forward(audio, *others):
        audio = audio.detach().requires_grad_()  # The reentrant kind needs such an input.
        return checkpoint(model, audio, *others, use_reentrant=reentrant)

    return partial(step, model, forward=forward)


def autocast_and_scaler(model):
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def run(batch):
        with torch.autocast("cpu", torch.float16):
            costs = model(*batch)
        scaler.scale(weighted(costs)).backward()
        scaler.step(optimizer)
        scaler.update()
        return costs.detach(), take_gradients(model)

    return run


def compiled(model):
    torch.compiler.reset()
    forward = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    if torch.__version__ < (2, 10):  # Later versions imply this, which the pruned ranges need.
        forward = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)(forward)
    return partial(step, model, forward=forward)


def exported(model):
    """With the first batch as its example, so the second has shapes that it has not seen."""
    shapes = [[Dim.AUTO] * tensor.ndim for tensor in BATCHES[0]]
    program = torch.export.export(model, tuple(BATCHES[0]), dynamic_shapes=shapes)
    return eager(program.module())


def _functional(model, batch):
    """The costs as a function of the parameters, and those."""
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    return partial(torch.func.functional_call, model, args=tuple(batch)), parameters


def _weighted_and_costs(costs_of, parameters):
    costs = costs_of(parameters)
    return weighted(costs), costs


def func_grad(model, batch):
    costs_of, parameters = _functional(model, batch)
    return torch.func.grad(partial(_weighted_and_costs, costs_of), has_aux=True)(parameters)[::-1]


def func_vjp(model, batch):
    costs, pull_back = torch.func.vjp(*_functional(model, batch))
    return costs, pull_back(upstream_of(costs))[0]


def func_vmap(model, batch):
    """An ensemble of two, of which the second is the model."""
    costs_of, parameters = _functional(model, batch)
    members = {name: torch.stack([x / 2, x]) for name, x in parameters.items()}
    each = torch.func.grad(partial(_weighted_and_costs, costs_of), has_aux=True)
    gradients, costs = torch.func.vmap(each, randomness="same")(members)
    return costs[1], {name: x[1] for name, x in gradients.items()}


def func_jacrev(model, batch):
    costs_of, parameters = _functional(model, batch)
    rows, costs = torch.func.jacrev(lambda x: (costs_of(x),) * 2, has_aux=True)(parameters)
    return costs, {name: torch.tensordot(upstream_of(costs), x, 1) for name, x in rows.items()}


def batched_gradients(model, batch):
    costs, parameters = model(*batch), dict(model.named_parameters())
    upstream = upstream_of(costs).diag()
    rows = torch.autograd.grad(costs, [*parameters.values()], upstream, is_grads_batched=True)
    return costs.detach(), {name: x.sum(0) for name, x in zip(parameters, rows, strict=True)}


def saved_tensor_hooks(model, batch):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return step(model, batch)


class _LightningModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        self.costs = self.model(*batch)
        return weighted(self.costs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def lightning_trainer(model, batch):
    module = _LightningModel(model)
    lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True).fit(module, iter([batch]))
    return module.costs.detach(), take_gradients(model)


def forward_mode(model, batch):
    costs_of, parameters = _functional(model, batch)
    torch.func.jvp(costs_of, (parameters,), (parameters,))


def second_derivative(model, batch):
    bias = model.output.bias
    (gradient,) = torch.autograd.grad(weighted(model(*batch)), bias, create_graph=True)
    torch.autograd.grad(gradient.square().sum(), bias)


def _of_model(function):
    return lambda model: partial(function, model)


WRAPPERS = {
    "Checkpointing, reentrant": partial(checkpointed, reentrant=True),
    "Checkpointing, not reentrant": partial(checkpointed, reentrant=False),
    "Autocast to float16, with `GradScaler`": autocast_and_scaler,
    "`torch.compile`: full graph, changing shapes": compiled,
    "`torch.export`, changing shapes": exported,
    "`torch.func.grad`": _of_model(func_grad),
    "`torch.func.vjp`": _of_model(func_vjp),
    "`torch.func.vmap` of `grad`": _of_model(func_vmap),
    "`torch.func.jacrev`": _of_model(func_jacrev),
    "`is_grads_batched=True`": _of_model(batched_gradients),
    "Saved-tensor hooks": _of_model(saved_tensor_hooks),
    "`copy.deepcopy`": lambda model: eager(copy.deepcopy(model)),
    "Pickling": lambda model: eager(pickle.loads(pickle.dumps(model))),
    "Parametrised weights": eager,
    "Lightning's `Trainer`": _of_model(lightning_trainer),
    "Forward mode": _of_model(forward_mode),
    "A second derivative": _of_model(second_derivative),
}
