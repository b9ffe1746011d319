"""The transducer family and the joiner by fp64 autograd, and random cases to hold against them.

Options are the product's keywords. A lattice is a list of arcs (frames, labels, scores): from the
cell (t, u), an arc leads to (t + frames, u + labels) and scores `scores[t, u]`. Paths run from
(0, 0) to (T, U).
"""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

import lattices
from lattices import Batch

NEVER = -1e30  # Stands for -inf, through which autograd gives NaN.
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
TOPOLOGIES = ["regular", "modified", "constrained"]
ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


def scale_gradient(value, factor):
    return value.detach() + factor * (value - value.detach())


def log_probabilities(logits, blank=0, fused_log_softmax=True, hat=False):
    scores = logits.clamp(min=NEVER)
    if hat:
        is_blank, gate = torch.arange(logits.shape[-1]) == blank, scores[..., blank, None]
        rest = scores.masked_fill(is_blank, NEVER).log_softmax(-1) + functional.logsigmoid(-gate)
        scores = torch.where(is_blank, functional.logsigmoid(gate), rest)
    elif fused_log_softmax:
        scores = scores.log_softmax(-1)
    return scores.masked_fill(logits == -math.inf, NEVER)


def lattice(logits, labels, *, blank, durations=(), big_blank_durations=(), sigma=0.0, **options):
    """The arcs of one utterance's [T, U+1, V] logits."""
    frames, width, symbols = logits.shape
    tokens = symbols - len(durations)
    blank %= tokens
    scorer = {key: options[key] for key in ("fused_log_softmax", "hat") if key in options}
    scores = log_probabilities(logits[..., :tokens], blank, **scorer) - sigma
    t, topology = torch.arange(frames).double()[:, None], options.get("topology", "regular")

    stay, emit = scores[..., blank], scores[:, range(width - 1), labels]
    if topology == "constrained":
        emit = emit + stay[:, 1:]
    emit = scale_gradient(emit, 1 + options.get("fastemit_lambda", 0))
    emit = emit + options.get("delay_penalty", 0) * ((frames - 1) / 2 - t)
    if options.get("windows") is not None:
        first, last = options["windows"].T
        emit = emit.masked_fill((t < first) | (t > last), NEVER)
    emit = functional.pad(emit, (0, 1), value=NEVER)

    if durations:
        waits = list(
            zip(durations, log_probabilities(logits[..., tokens:]).unbind(-1), strict=True)
        )
        arcs = [(d, 1, (emit + wait).masked_fill(t + d >= frames, NEVER)) for d, wait in waits]
        return arcs + [(d, 0, stay + wait) for d, wait in waits if d > 0]
    big = [(d, 0, scores[..., blank - 1 - i]) for i, d in enumerate(big_blank_durations)]
    return [(int(topology != "regular"), 1, emit), (1, 0, stay), *big]


def total(arcs, combine=torch.logsumexp):
    """The score of all paths, or with `torch.amax` the best one's, a diagonal t + u at a time."""
    frames, width = arcs[0][2].shape
    u = torch.arange(width)
    t = torch.arange(frames + width)[:, None] - u
    t = t.masked_fill((t < 0) | (t > frames), frames)
    scores = functional.pad(torch.stack([arc[2] for arc in arcs]), (0, 0, 0, 1), value=NEVER)
    # Entry [n, arc, u] is the arc that arrives at (n - u, u). Rolling wraps only NEVER around.
    steps = [(dt + du, du) for dt, du, _ in arcs]
    arriving = [
        functional.pad(leaving, (0, 0, step, 0), value=NEVER)[: len(t)].roll(du, 1)
        for leaving, (step, du) in zip(scores[:, t, u], steps, strict=True)
    ]
    start = torch.full([width], NEVER, dtype=torch.float64)
    start[0] = 0
    sums = [(start, start.roll(1))]
    for n, arrive in enumerate(torch.stack(arriving, 1)[1:].unbind(), 1):
        before = torch.stack([sums[max(n - step, 0)][du] for step, du in steps])
        reached = combine(before + arrive, 0)
        sums.append((reached, reached.roll(1)))
    result = sums[-1][0][-1] + 0 * scores.sum()
    return result if result > NEVER / 1e6 else 0 * scores.sum() - math.inf


def paths(logits, labels, *, blank, durations=(), big_blank_durations=(), sigma=0.0, **options):
    """Every path's (score, frames of its labels, cells), sharing no rule with `lattice`."""
    frames, tokens = len(logits), logits.shape[-1] - len(durations)
    blank %= tokens
    topology, windows = options.get("topology", "regular"), options.get("windows")

    def token(t, u, column):
        row = logits[t, u, :tokens].exp()
        if options.get("hat"):
            stays = row[blank] / (1 + row[blank])
            share = row[column] / (row.sum() - row[blank])
            return (stays if column == blank else (1 - stays) * share).log()
        divisor = row.sum() if options.get("fused_log_softmax", True) else 1
        return (row[column] / divisor).log() - sigma

    def moves(t, u):
        """Each way out of a cell: frames taken, whether it is a label, and its score."""
        waits = dict(zip(durations, logits[t, u, tokens:].softmax(0).log(), strict=True))
        for taken, wait in (waits or {1: 0}).items():
            if taken > 0:
                yield taken, False, token(t, u, blank) + wait
        for i, taken in enumerate(big_blank_durations):
            yield taken, False, token(t, u, blank - 1 - i)
        if u < len(labels) and (windows is None or windows[u][0] <= t <= windows[u][1]):
            score = token(t, u, labels[u])
            score = score + token(t, u + 1, blank) if topology == "constrained" else score
            score = score + options.get("fastemit_lambda", 0) * (score - score.detach())
            score = score + options.get("delay_penalty", 0) * ((frames - 1) / 2 - t)
            for taken, wait in (waits or {0 if topology == "regular" else 1: 0}).items():
                yield taken, True, score + wait

    def walk(t, u, score, emitted, cells, after_label):
        if t < frames:
            for taken, label, step in moves(t, u):
                so_far = score + step, emitted + [t] * label, [*cells, (t, u)]
                yield from walk(t + taken, u + label, *so_far, label)
        elif (t, u) == (frames, len(labels)) and not (after_label and topology == "regular"):
            yield score, emitted, cells

    return list(walk(0, 0, 0, [], [], False))


def utterances(batch, options):
    """Each utterance's fp64 logits as a leaf, its labels and its own options, on the CPU."""
    for b, cells in enumerate(batch.cells(batch.logits.detach().cpu())):
        own, count = dict(options), cells.shape[1] - 1
        if own.get("windows") is not None:
            own["windows"] = own["windows"][b, :count].cpu()
        yield cells.double().clone().requires_grad_(), batch.targets[b, :count].tolist(), own


def expected(batch, upstream=None, clamp=-1, **options):
    """The costs, and the padded gradient of their sum weighted by `upstream`."""
    costs, gradient = [], torch.zeros(batch.logits.shape, dtype=torch.float64)
    for b, (logits, labels, own) in enumerate(utterances(batch, options)):
        cost = -total(lattice(logits, labels, **own))
        (part,) = torch.autograd.grad(cost, logits)
        if clamp > 0:
            part[..., : part.shape[-1] - len(own.get("durations", ()))].clamp_(-clamp, clamp)
        batch.cells(gradient)[b].copy_(part * (1 if upstream is None else upstream[b].item()))
        costs.append(cost.item())
    return torch.tensor(costs, dtype=torch.float64), gradient


def posteriors(batch, combine=torch.logsumexp, **options):
    """Each utterance's score, and the padded [B, T, U+1] posteriors of label and blank arcs."""
    scores, arcs_taken = [], torch.zeros(2, *batch.logits.shape[:3], dtype=torch.float64)
    for b, (logits, labels, own) in enumerate(utterances(batch, options)):
        arcs = [
            (*arc[:2], arc[2].detach().requires_grad_()) for arc in lattice(logits, labels, **own)
        ]
        score = total(arcs, combine)
        parts = torch.autograd.grad(score, [arc[2] for arc in arcs])
        for padded, part in zip(arcs_taken, parts, strict=True):
            batch.cells(padded)[b].copy_(part)
        scores.append(score.item())
    return torch.tensor(scores, dtype=torch.float64), *arcs_taken


def assert_close(costs, gradient, wanted):
    """To the contract's precision, and in float64 to that of float64."""
    if gradient.dtype == torch.float64:
        got = costs.detach().cpu(), gradient.cpu()
        torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10)
    else:
        lattices.assert_close(costs.detach(), gradient, wanted)


def make_batch(shapes, symbols=7, reserved=(0,), device="cpu", dtype=torch.float32, seed=0, pad=0):
    """The labels avoid the `reserved` columns."""
    generator = torch.Generator().manual_seed(seed)
    frames, labels = torch.tensor(shapes, dtype=torch.int32).T.contiguous()
    size = (len(shapes), int(frames.max()) + pad, int(labels.max()) + 1 + pad, symbols)
    free = torch.tensor(sorted(set(range(symbols)) - {c % symbols for c in reserved}) or [0])
    targets = free[torch.randint(len(free), (size[0], size[2] - 1), generator=generator)].int()
    logits = torch.randn(size, generator=generator).to(dtype)
    return Batch(*(tensor.to(device) for tensor in (logits, targets, frames, labels)))


def random_shapes(rng, count=3):
    sizes = [0, 1, 2, 4, 7, 18]
    return [(rng.randint(1, 20), rng.choice(sizes)) for _ in range(rng.randint(1, count))]


def random_windows(rng, targets, frames, labels, slack=3):
    """Around a random path, or now and then anywhere. They overhang, and reverse in padding."""
    windows = torch.tensor([9, -1]).repeat(*targets.shape, 1)
    for b, (count, length) in enumerate(zip(labels.tolist(), frames.tolist(), strict=True)):
        draw = rng.sample if count <= length else lambda pool, k: rng.choices(pool, k=k)
        centres = draw(range(length), count)
        for u, centre in enumerate(sorted(centres) if slack > 3 or rng.random() < 0.9 else centres):
            windows[b, u, 0] = centre - rng.randint(0, slack)
            windows[b, u, 1] = centre + rng.randint(0, slack)
    return windows.to(targets.device)


def random_variants(rng, integers):
    """Any mixture of the keywords that combine."""
    options = {
        "fastemit_lambda": rng.choice([0.01, 0.5]),
        "delay_penalty": rng.choice([0.003, 0.05]),
        "topology": rng.choice(TOPOLOGIES[1:]),
        "windows": random_windows(rng, *integers),
        "hat": True,
    }
    return {key: value for key, value in options.items() if rng.random() < 0.5}


def restrided(rng, tensor):
    """The same values, perhaps transposed in memory, sliced or spread out."""
    form = rng.randrange(4)
    if form == 1 and tensor.ndim > 1:
        return tensor.mT.contiguous().mT
    if form == 2:
        return functional.pad(tensor, (1, 2))[..., 1:-2]
    return tensor.repeat_interleave(2, -1)[..., ::2] if form == 3 else tensor.clone()


def untidy_integers(rng, targets, frames, labels, options):
    """The integers and options with -1 in padding, in any width, place and strides."""

    def untidy(tensor):
        place, dtype = rng.choice(["cpu", tensor.device]), rng.choice([torch.int32, torch.int64])
        return restrided(rng, tensor.to(place, dtype))

    padding = torch.arange(targets.shape[1], device=labels.device) >= labels[:, None]
    integers = [untidy(x) for x in (targets.masked_fill(padding, -1), frames, labels)]
    return integers, {key: untidy(x) if key == "windows" else x for key, x in options.items()}


def untidy(rng, batch, options):
    """Arguments with NaN in padding, or packed; and what lays a padded gradient out like them."""
    logits = torch.full_like(batch.logits, math.nan)
    for cells, values in zip(batch.cells(logits), batch.cells(batch.logits), strict=True):
        cells.copy_(values)
    layout = rng.choice([batch.pack, lambda padded: padded])
    integers, options = untidy_integers(rng, *batch.integers, options)
    return (restrided(rng, layout(logits)), *integers), options, layout


def differentiate(loss, logits, *integers, upstream=None, **options):
    leaf = logits.detach().requires_grad_()
    costs = loss(leaf, *integers, reduction="none", **options)
    upstream = torch.ones_like(costs) if upstream is None else upstream.to(costs)
    return costs.detach(), torch.autograd.grad(costs, leaf, upstream)[0]


def reductions(costs, labels):
    """Each reduction's value."""
    labels = labels.cpu()
    return {
        None: costs,
        "none": costs,
        "sum": costs.sum(),
        "mean": costs.mean(),
        "mean_batch": costs.mean(),
        "mean_volume": costs.sum() / labels.sum().clamp(min=1),
        "mean_per_label": (costs / labels.clamp(min=1)).mean(),
    }


@dataclass
class Joiner:
    encoder: torch.Tensor
    predictor: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor
    frames: torch.Tensor
    labels: torch.Tensor

    @property
    def floats(self):
        return self.encoder, self.predictor, self.weight, self.bias

    @property
    def integers(self):
        return self.targets, self.frames, self.labels

    def with_floats(self, floats):
        return Joiner(*floats, *self.integers)

    def map(self, function):
        return self.with_floats(None if x is None else function(x) for x in self.floats)

    def leaves(self):
        return self.map(lambda x: x.detach().requires_grad_())

    def logits(self, activation="tanh", negative_slope=0.01, mask=1):
        sums = self.encoder[:, :, None] + self.predictor[:, None]
        slope = [negative_slope] if activation == "leaky_relu" else []
        hidden = ACTIVATIONS[activation](sums, *slope) * mask
        return Batch(functional.linear(hidden, self.weight, self.bias), *self.integers)


def make_joiner(shapes, hidden=12, symbols=7, reserved=(0,), device="cpu", seed=0, pad=0):
    """Flat inputs, as from an untrained model."""
    batch = make_batch(shapes, symbols, reserved, device, seed=seed, pad=pad)
    count, frames, width, _ = batch.logits.shape
    generator = torch.Generator().manual_seed(seed)
    sizes = (count, frames, hidden), (count, width, hidden), (symbols, hidden), (symbols,)
    floats = (
        (torch.randn(size, generator=generator) * deviation).to(device)
        for size, deviation in zip(sizes, (0.5, 0.5, hidden**-0.5, 0.1), strict=True)
    )
    return Joiner(*floats, *batch.integers)


def expected_joint(joiner, activation="tanh", negative_slope=0.01, mask=1, **options):
    """The costs, and the gradients of encoder, predictor, weight and bias (None without one)."""
    joiner = joiner.map(lambda x: x.cpu().double()).leaves()
    batch = joiner.logits(activation, negative_slope, mask)
    costs, gradient = expected(batch, **options)
    batch.logits.backward(gradient)
    return costs, joiner.map(lambda x: x.grad).floats


def differentiate_joint(loss, joiner, upstream=None, **options):
    joiner = joiner.leaves()
    costs = loss(*joiner.floats, *joiner.integers, reduction="none", **options)
    costs.backward(torch.ones_like(costs) if upstream is None else upstream.to(costs))
    return costs.detach(), joiner.map(lambda x: x.grad).floats


def assert_joint_close(costs, gradients, wanted, products=torch.float32, bound=None, floor=0.01):
    """Gradients in relative norm, plus their own rounding. A norm below `floor` counts as that."""
    cost_bound, usual = {
        torch.float64: (1e-10, 1e-10),
        torch.float32: (1e-6, 2e-5),
        torch.float16: (1e-3, 4e-3),
        torch.bfloat16: (8e-3, 3e-2),
    }[products]
    got = costs.detach().cpu().double()
    torch.testing.assert_close(got, wanted[0], rtol=cost_bound, atol=cost_bound)
    names = "encoder", "predictor", "weight", "bias"
    for name, gradient, exact in zip(names, gradients, wanted[1], strict=True):
        assert (gradient is None) == (exact is None), name
        if exact is not None:
            assert gradient.shape == exact.shape, name
            error = (gradient.cpu().double() - exact).norm() / exact.norm().clamp(min=floor)
            rounding = torch.finfo(gradient.dtype).eps / 2
            assert error <= (bound or usual) + rounding, f"{name} is off by {error:.2g}"


def dropout_mask(seeded, like):
    """The [B, T, U+1, H] mask of `seeded`, a function from a joiner and options to its gradients.

    It is read from other shapes than `like`'s, so it is right only if it depends on none. A frame
    or a state with a single cell on the only path has a zero gradient just where that is dropped.
    """
    (count, frames, hidden), width = like.encoder.shape, like.predictor.shape[1]
    options = {"activation": "identity", "tolerance": 0.0}
    mask = torch.zeros(count, frames, width, hidden, dtype=torch.bool)
    device = like.encoder.device
    probe = make_joiner([(1, width - 1)] * count, hidden, device=device)
    mask[:, 0] = seeded(probe, **options)[1] != 0
    for u in range(width):
        probe = make_joiner([(frames, u)] * count, hidden, device=device)
        windows = torch.zeros(count, u, 2, dtype=torch.int32)
        mask[:, 1:, u] = seeded(probe, windows=windows, **options)[0][:, 1:] != 0
    return mask


def same_bits(first, second):
    return all(map(torch.equal, (first[0], *first[1]), (second[0], *second[1])))
