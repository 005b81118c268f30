"""How gradients become new weights: optimisers, schedules, scaling, BN statistics."""
