# The published MS1MV3 run, with guided operators as in the authors' latest config. Its teacher
# gives no gradient, so there is none here.
# The `paper-` recipes draw their own occluders and take the device's precision. See docs/paper.md.
extends: ms1m
model:
  masking: {guided: true}
distillation:
  teacher: none
train:
  warmup_epochs: 0
  # The last weights are scored. The test files in data.root must not choose among them.
  keep_best: false
