# The published CASIA-WebFace run, with the default operators. Add --init with a trained IResNet-50.
# Every `paper-` recipe draws its own covers, and takes the device's precision: see docs/paper.md.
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
