# The published LightCNN run, with the default FM operators.
# Add --init LightCNN_29Layers_V2_checkpoint.pth.tar.
# The `paper-` recipes draw their own occluders and take the device's precision. See docs/paper.md.
extends: webface-lightcnn
distillation:
  teacher: none
train:
  warmup_epochs: 0
  # The last weights are scored. The test files in data.root must not choose among them.
  keep_best: false
