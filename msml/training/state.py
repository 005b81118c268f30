"""A learner's tensors by name, as checkpoints store them. They are live: copying in restores."""

from dataclasses import dataclass

from torch import Tensor, nn

from msml.training.learner import Learner

NETWORK = "objective.network."
TEACHER = "teacher.network."


@dataclass
class State:
    common: dict[str, Tensor]
    """The same in every process."""
    rows: dict[str, Tensor]
    """One row for each of `classes`: the centres, and the optimiser's state for them."""
    classes: range


def live_state(learner: Learner) -> State:
    parts = {"objective": learner.objective, "head": learner.head, "teacher": learner.teacher}
    modules = nn.ModuleDict({name: part for name, part in parts.items() if part is not None})
    common = dict(modules.state_dict())
    for name, parameter in modules.named_parameters():
        for key, value in learner.updater.optimizer.state.get(parameter, {}).items():
            common[f"{name}:{key}"] = value

    per_class = [
        name
        for name, tensor in common.items()
        if name.partition(":")[0] in ("head.weight", "head.bias") and tensor.ndim
    ]
    rows = {name: common.pop(name) for name in per_class}
    if learner.shard is None:
        return State(common, rows, range(len(rows.get("head.weight", ()))))
    if learner.shard.sampled:
        rows = {f"head.weight:{key}": value for key, value in learner.updater.row_state.items()}
        rows["head.weight"] = common.pop("head.centres")
    return State(common, rows, learner.shard.classes)
