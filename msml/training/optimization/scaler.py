"""Loss scaling for float16."""

import torch


class MaxClipGradScaler(torch.amp.GradScaler):
    """Starts at the batch size, doubles after 100 clean steps, and stops at 128 times that size."""

    def __init__(self, batch_size: int, device: str = "cuda", enabled: bool = True) -> None:
        super().__init__(device, float(batch_size), growth_interval=100, enabled=enabled)
        self.max_scale = 128.0 * batch_size

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(new_scale)
        if self.is_enabled() and self._scale is not None:
            self._scale.clamp_(max=self.max_scale)  # In place, to spare a wait for the device.
