"""SOAP (Vyas and co-authors, 2024): Adam in the eigenbasis of each layer's gradients."""

from typing import Any

import torch
from torch import Tensor

_SLOW_DECAY = 0.99
_STEPS_BETWEEN_BASES = 20
# A thinner matrix gains little, and a longer side costs more than it gains.
_SHORTEST_SIDE, _LONGEST_SIDE = 16, 1024


class Soap(torch.optim.Optimizer):
    """SOAP with decoupled weight decay. `momentum` is Adam's first beta.

    Each tensor is taken as a matrix, whose gradient is turned into the eigenbases of its rows' and
    its columns' covariances. Adam takes its step there, and the step is turned back. A vector or a
    thin matrix gets plain AdamW. The state is made at once, so that a resume can copy into it.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float, weight_decay: float) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = _new_state(parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    gradient = _as_matrix(parameter.grad)
                    direction = _direction(gradient, self.state[parameter], group["momentum"])
                    if group["weight_decay"]:
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"])


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.ndim else 1, -1)


def _new_state(parameter: Tensor) -> dict[str, Tensor]:
    shape, device = _as_matrix(parameter).shape, parameter.device
    state = {
        "step": torch.zeros(()),  # On the host, so that reading it never waits for a GPU.
        "exp_avg": torch.zeros(shape, device=device),
        "exp_avg_sq": torch.zeros(shape, device=device),
    }
    for axis, side in enumerate(shape):
        if min(shape) >= _SHORTEST_SIDE and side <= _LONGEST_SIDE:
            state[f"covariance{axis}"] = torch.zeros(side, side, device=device)
            state[f"basis{axis}"] = torch.eye(side, device=device)
    return state


def _direction(gradient: Tensor, state: dict[str, Tensor], momentum: float) -> Tensor:
    step = int(state["step"].add_(1))
    for axis, rows in enumerate((gradient, gradient.T)):
        if f"basis{axis}" in state:
            state[f"covariance{axis}"].addmm_(rows, rows.T, beta=_SLOW_DECAY)
            if step % _STEPS_BETWEEN_BASES == 0 or step in (2, 4, 10):
                _refresh_basis(state, axis)
    left, right = state.get("basis0"), state.get("basis1")

    def turned(matrix: Tensor, back: bool = False) -> Tensor:
        if left is not None:
            matrix = (left if back else left.T) @ matrix
        return matrix if right is None else matrix @ (right.T if back else right)

    mean = state["exp_avg"].lerp_(gradient, 1 - momentum)
    square = state["exp_avg_sq"].lerp_(turned(gradient).square(), 1 - _SLOW_DECAY)
    spread = (square / (1 - _SLOW_DECAY**step)).sqrt_().add_(1e-10)
    # Just after a change of basis, the spread can be far too small for the mean.
    ratio = (turned(mean) / (1 - momentum**step) / spread).clamp_(-3, 3)
    return turned(ratio, back=True)


def _refresh_basis(state: dict[str, Tensor], axis: int) -> None:
    """One step of power iteration, with the strongest directions first."""
    basis = state[f"basis{axis}"]
    product = state[f"covariance{axis}"] @ basis
    order = (product * basis).sum(0).argsort(descending=True, stable=True)
    state["exp_avg_sq"].copy_(state["exp_avg_sq"].index_select(axis, order))
    # Directions that no gradient has touched stay as they are.
    product = product / product.abs().max().clamp(min=1e-30) + 1e-6 * basis
    basis.copy_(torch.linalg.qr(product[:, order]).Q)
