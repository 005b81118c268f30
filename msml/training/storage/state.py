"""A task's tensors by name, as checkpoints store them. They are live: copying in restores."""

from dataclasses import dataclass

from torch import Tensor, nn

from msml.losses import PartialFC
from msml.training.optimization.updater import Updater


@dataclass
class State:
    common: dict[str, Tensor]
    """The same in every process."""
    rows: dict[str, Tensor]
    """One row for each of `classes`: the centres, and the optimiser's state for them."""
    classes: range


def live_state(modules: nn.ModuleDict, updater: Updater, shard: PartialFC | None) -> State:
    common = dict(modules.state_dict())
    for name, parameter in modules.named_parameters():
        for key, value in updater.optimizer.state.get(parameter, {}).items():
            common[f"{name}:{key}"] = value

    per_class = [
        name
        for name, tensor in common.items()
        if name.partition(":")[0] in ("head.weight", "head.bias") and tensor.ndim
    ]
    rows = {name: common.pop(name) for name in per_class}
    if shard is None:
        return State(common, rows, range(len(rows.get("head.weight", ()))))
    if shard.sampled:
        rows = {f"head.weight:{key}": value for key, value in updater.row_state.items()}
        rows["head.weight"] = common.pop("head.centres")
    return State(common, rows, shard.classes)
