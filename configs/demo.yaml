# A few minutes on a CPU, on synthetic people that MSML draws itself. Nothing is downloaded.
extends: small
data:
  root: null
  synthetic: {kind: people, classes: 300, images: 2400}
model:
  dropout: 0.1
  segmentation: {width: 0.25}
train:
  epochs: 9
  batch_size: 64
  warmup_epochs: 1
  validate_every: 200
