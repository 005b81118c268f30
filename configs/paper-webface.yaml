# The published CASIA-WebFace run, with the default FM operators.
# Add --init with a trained IResNet-50.
# The `paper-` recipes draw their own occluders and take the device's precision. See docs/paper.md.
extends: webface
model:
  # The published config states 0.4, which had no effect.
  dropout: 0
distillation:
  teacher: none
train:
  warmup_epochs: 0
  # The last weights are scored. The test files in data.root must not choose among them.
  keep_best: false
