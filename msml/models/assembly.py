"""Putting a file's tensors into a network: all of them, or none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from msml.errors import MSMLError
from msml.models.network import Network

_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}


class _LeaveParametersEmpty(TorchFunctionMode):
    """Skips drawing weights that are about to be overwritten, which is most of a load's time."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


def assemble(
    build: Callable[[], Network],
    tensors: Mapping[str, Tensor],
    *,
    name_in_file: Callable[[str], str] = str,
    check_first: bool = True,
) -> Network:
    """`build()` holding `tensors`, in eval mode.

    `check_first` compares them with a copy that takes no memory, so that a small file cannot
    ask for a huge network.
    """
    with torch.random.fork_rng(devices=[]), _LeaveParametersEmpty():
        if check_first:
            with torch.device("meta"):
                outline = build()
            _match(outline, tensors, name_in_file)
        network = build()
    network.load_state_dict(_match(network, tensors, name_in_file))
    require_finite(network.state_dict())
    return network.eval()


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    spoiled = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    if spoiled:
        raise MSMLError(f"some weights are NaN or infinite: {_first_few(spoiled)}.")


def _match(
    network: Network, tensors: Mapping[str, Tensor], name_in_file: Callable[[str], str]
) -> dict[str, Tensor]:
    state = network.state_dict()
    names = {key: name_in_file(key) for key in state}
    missing, misshapen = [], []
    for key, name in names.items():
        if name not in tensors:
            # BN's step counter changes no output, and converters often drop it.
            if not key.endswith("num_batches_tracked"):
                missing.append(name)
        elif tensors[name].shape != state[key].shape:
            misshapen.append(f"{name} is {[*tensors[name].shape]}, not {[*state[key].shape]}")
        else:
            state[key] = tensors[name]
    unknown = sorted(set(tensors) - set(names.values()))
    faults = {"Missing": missing, "Wrong shape": misshapen, "Not part of it": unknown}
    if any(faults.values()):
        lines = [f"\n  {fault}: {_first_few(found)}" for fault, found in faults.items() if found]
        raise MSMLError(f"the weights do not fit {network.config.backbone}.{''.join(lines)}")
    return state


def _first_few(names: Sequence[str]) -> str:
    return "; ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
