"""The segmentation branches that read pixels."""
