# A few minutes on a CPU, on synthetic people that MSML draws itself. Nothing is downloaded.
extends: small
data:
  root: null
  synthetic: {kind: people, classes: 300, images: 2400}
model:
  dropout: 0.1
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
train:
  epochs: 8
  batch_size: 64
  warmup_epochs: 1
  validate_every: 150
