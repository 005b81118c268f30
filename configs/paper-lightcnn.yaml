# The published LightCNN run, with the default operators.
# Add --init LightCNN_29Layers_V2_checkpoint.pth.tar.
# Every `paper-` recipe draws its own covers, and takes the device's precision: see docs/paper.md.
extends: webface-lightcnn
distillation:
  teacher: none
train:
  warmup_epochs: 0
  # The last weights are scored. The test files in data.root must not choose among them.
  keep_best: false
