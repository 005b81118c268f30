# The published CASIA-WebFace run, with the default operators. Add --init with a trained IResNet-50.
# Every `paper-` recipe draws its own covers, and takes the device's precision: see docs/paper.md.
extends: webface
distillation:
  teacher: none
train:
  warmup_epochs: 0
