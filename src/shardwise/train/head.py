"""The loss taken inside a model's output head, a few rows of logits at a time, and only where there is a label."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.context_parallel import SplitTensor, sum_over

_FEWEST_ROWS = 128

Weighting = Callable[[slice | Tensor, Tensor], Tensor]
"""From some targets' indices and their log-probabilities to their weights, which are constants to autograd.

Any loss that is a sum of functions of single log-probabilities has the gradient of such a weighted loss: a token's
weight is minus the derivative. So that loss too needs only a few rows of logits at a time.
"""


@dataclass(frozen=True)
class Targets:
    """One entry for each position that has a loss."""

    places: Tensor  # Among the microbatch's positions, row after row.
    tokens: Tensor
    weights: Tensor
    weighting: Weighting | None = None
    """If given, it replaces `weights`. It is asked for every target on every rank, perhaps twice."""

    def weights_of(self, rows: slice, losses: Tensor) -> Tensor:
        return self.weights[rows] if self.weighting is None else self.weighting(rows, -losses.detach())

    def summed(self, loss_of: Callable[[Tensor, "Targets"], Tensor], by_token: Tensor) -> Tensor:
        """`loss_of` these targets, given their rows' hidden states or logits, whose tokens a group may have split."""
        if not isinstance(by_token, SplitTensor) or by_token.cut.dim != 1:
            return loss_of(by_token.flatten(0, -2), self)
        own, length, group = by_token.cut.own, by_token.cut.length, by_token.cut.group
        rows, columns = self.places // length, self.places % length - own.start
        kept = ((columns >= 0) & (columns < len(own))).nonzero()[:, 0]
        ours = Targets((rows * len(own) + columns)[kept], self.tokens[kept], self.weights[kept])
        part = by_token.part().flatten(0, -2)
        if (weighting := self.weighting) is None or not len(self.tokens):
            return sum_over(group, loss_of(part, ours), "the loss")
        logprobs = torch.zeros_like(self.weights)

        def weigh(among_ours: slice | Tensor, values: Tensor) -> Tensor:
            logprobs[kept[among_ours]] = values
            return weighting(kept[among_ours], values)

        loss = loss_of(part, replace(ours, weighting=weigh))
        # A weighting keeps what it is shown, so it is shown the other ranks' targets too.
        weighting(slice(None), sum_over(group, logprobs, "the log-probabilities"))
        return sum_over(group, loss, "the loss")


@dataclass(frozen=True)
class LogitTransform:
    """What is done to a head's output before the softmax: a factor, a soft cap, and then a temperature."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    @staticmethod
    def of(config: Any, temperature: float) -> "LogitTransform":
        """A guess from the usual names, which `ChunkedHead` checks against what the model does."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return LogitTransform(scale, getattr(config, "final_logit_softcapping", None) or None, temperature)

    def apply_(self, logits: Tensor) -> Tensor | float:
        """Change `logits` in place, and return the derivative."""
        slope = self.scale / self.temperature
        if self.cap is None:
            if slope != 1:
                logits.mul_(slope)
            return slope
        derivative = logits.mul_(self.scale / self.cap).tanh_().square().neg_().add_(1).mul_(slope)
        logits.mul_(self.cap / self.temperature)
        return derivative


class ChunkedHead:
    """Takes over a linear head's forward. Make this before the model is sharded, so that it runs on full weights.

    The model gets one made-up row of logits in place of the real ones. What it makes of that row shows whether the
    loss has left out anything that the model would have done after its head.
    """

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        self._head = head
        self._transform = transform
        self._targets: Targets | None = None
        self._calls: list[tuple[Tensor, torch.Size, Tensor]] = []
        self._checked: set[bool] = set()  # With gradients on, and off.
        head.forward = self._forward  # type: ignore[method-assign,assignment]

    @staticmethod
    def of(model: Any, temperature: float) -> "ChunkedHead | None":
        head = chunked_head(model)
        return (
            None if head is None else ChunkedHead(head, LogitTransform.of(model.config.get_text_config(), temperature))
        )

    def loss(self, model: Any, inputs: dict[str, Any], targets: Targets) -> Tensor | None:
        """The weighted sum of the targets' losses, or None if this model's logits cannot be had this way."""
        self._targets = targets
        try:
            logits = model(**inputs).logits
        finally:
            calls, self._calls, self._targets = self._calls, [], None
        if len(calls) != 1 or calls[0][1] != inputs["input_ids"].shape:
            return None
        loss, _, made_up = calls[0]
        if torch.is_grad_enabled() not in self._checked:  # Not each time, as it makes the host wait for the device.
            if not self._is_as_expected(logits, made_up.dtype):
                return None
            self._checked.add(torch.is_grad_enabled())
        return loss

    def _forward(self, hidden: Tensor) -> Tensor:
        head, targets = self._head, self._targets
        if targets is None:
            return nn.Linear.forward(head, hidden)

        def loss_of(rows: Tensor, own: Targets) -> Tensor:
            return _Loss.apply(rows, head.weight, head.bias, own, self._transform, torch.is_grad_enabled())

        loss = targets.summed(loss_of, hidden)
        made_up = self._ramp(hidden.device, hidden.dtype)
        self._calls.append((loss, hidden.shape[:-1], made_up))
        return made_up

    def _ramp(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.linspace(-100, 100, self._head.out_features, device=device).to(dtype).view(1, 1, -1)

    def _is_as_expected(self, logits: Tensor, dtype: torch.dtype) -> bool:
        expected = self._ramp(logits.device, dtype).float()
        replace(self._transform, temperature=1.0).apply_(expected)
        if logits.requires_grad or logits.shape != expected.shape:
            return False
        return torch.allclose(logits.float(), expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-5)


def chunked_head(model: Any) -> nn.Linear | None:
    """The model's head, if it is an ordinary linear layer: one with LoRA on it is not."""
    head = model.get_output_embeddings()
    return head if type(head) is nn.Linear and "forward" not in vars(head) else None


def loss_bytes(head: nn.Linear, config: Any, dtype: torch.dtype, tokens: int) -> int:
    """The most memory that `_Loss` has at once, if every token has a label."""
    weight = head.weight
    chunk = min(tokens, _chunk_rows(weight)) * head.out_features
    gradients = 4 * (tokens * head.in_features + weight.numel() * weight.requires_grad)
    slopes = 0 if LogitTransform.of(config, 1.0).cap is None else 4 * chunk
    # In 16 bits there are the logits in fp32 too, and a chunk's part of the weight's gradient.
    copies = 0 if dtype == torch.float32 else 4 * chunk + dtype.itemsize * weight.numel() * weight.requires_grad
    return gradients + dtype.itemsize * chunk + slopes + copies


class _Loss(torch.autograd.Function):
    """The result is a scalar, so its gradients are known in forward up to a factor, and no logit is computed twice.

    Nothing is saved through autograd. A head that is a unit would else be recomputed, when its targets are gone.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        transform: LogitTransform,
        learns: bool,
    ) -> Tensor:
        given = hidden, weight, bias
        grads = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and learns and needed else None
            for tensor, needed in zip(given, ctx.needs_input_grad, strict=False)
        ]
        ctx.grads, ctx.dtype = grads, weight.dtype
        step, count = _chunk_rows(weight), len(targets.places)
        buffer = hidden.new_empty(min(step, count), len(weight))
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            places, tokens = targets.places[rows], targets.tokens[rows, None]
            inputs = hidden.index_select(0, places)
            outputs = buffer[: len(inputs)]
            if bias is None:
                torch.mm(inputs, weight.T, out=outputs)
            else:
                torch.addmm(bias, inputs, weight.T, out=outputs)
            logits = outputs.float()
            slope = transform.apply_(logits)
            picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, tokens)
            sums = logits.exp_().sum(1, keepdim=True)
            losses = sums.log() - picked
            weights = targets.weights_of(rows, losses[:, 0])[:, None]
            total += (weights * losses).sum()
            if learns:
                logits.mul_(weights / sums).scatter_add_(1, tokens, -weights)
                if isinstance(slope, Tensor) or slope != 1:
                    logits.mul_(slope)
                _add_gradients(grads, places, outputs.copy_(logits), inputs, weight)
            del logits, slope  # Or they would be there beside the next chunk's.
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(factor).to(ctx.dtype) for grad in grads), None, None, None


def _chunk_rows(weight: Tensor) -> int:
    """Each chunk reads and writes the weight's gradient, so chunks much smaller than that save little and cost time."""
    return max(_FEWEST_ROWS, weight.shape[1] // 2)


def _add_gradients(
    grads: list[Tensor | None], places: Tensor, of_logits: Tensor, inputs: Tensor, weight: Tensor
) -> None:
    of_hidden, of_weight, of_bias = grads
    if of_hidden is not None:
        of_hidden.index_copy_(0, places, (of_logits @ weight).float())
    if of_weight is not None and weight.dtype == torch.float32:
        of_weight.addmm_(of_logits.T, inputs)
    elif of_weight is not None:
        of_weight += of_logits.T @ inputs
    if of_bias is not None:
        of_bias += of_logits.sum(0, dtype=torch.float32)
