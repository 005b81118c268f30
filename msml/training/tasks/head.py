"""The head that a config names."""

from msml.config.run import HeadConfig
from msml.errors import MSMLError, choices_hint
from msml.losses import MARGINS, Margin, MarginHead, PartialFC, SoftmaxHead
from msml.losses.collectives import Group
from msml.plugins import is_plugin, load_plugin

Head = SoftmaxHead | MarginHead | PartialFC


def build_margin(config: HeadConfig) -> Margin | None:
    """None for the heads that have no margin. Bad names and options are refused here."""
    kind = config.kind
    if kind in ("softmax", "none"):
        if config.options or _is_partial(config):
            raise MSMLError(
                f"head.kind {kind} takes no head.options, head.partial_fc or head.sample_rate. "
                "Remove them, or choose a normalised head such as cosface."
            )
        return None
    if kind not in MARGINS and not is_plugin(kind):
        hint = choices_hint(kind, ["softmax", *MARGINS, "none"])
        raise MSMLError(f"head.kind '{kind}' is unknown. {hint}")
    try:
        margin = (MARGINS.get(kind) or load_plugin(kind))(**config.options)
    except (TypeError, ValueError) as error:
        raise MSMLError(f"head.options {config.options} do not fit {kind}: {error}.") from None
    if not isinstance(margin, Margin):
        raise MSMLError(f"head.kind '{kind}' must be a subclass of msml.losses.Margin.")
    return margin


def build_head(
    config: HeadConfig, embedding_size: int, num_classes: int, group: Group, total_batch: int
) -> Head:
    size, margin = config.projection or embedding_size, build_margin(config)
    if margin is None:
        return SoftmaxHead(size, num_classes)
    if _is_partial(config):
        return PartialFC(size, num_classes, margin, group, config.sample_rate, total_batch)
    return MarginHead(size, num_classes, margin, group)


def _is_partial(config: HeadConfig) -> bool:
    return config.partial_fc or config.sample_rate < 1
