# A few minutes on a CPU, on synthetic people that MSML draws itself. Nothing is downloaded.
extends: small
data:
  root: null
  synthetic: {kind: people, classes: 600, images: 4200}
occlusion:
  mix: {rendered: 4, rectangle: 1.5, ellipse: 1, polygon: 1, glasses: 0.5, scarf: 0.5, hand: 1, object: 1, none: 3}
model:
  dropout: 0.1
  segmentation: {width: 0.25}
head:
  # In so short a run, a wider margin leaves look-alikes closer together.
  options: {s: 20, m: 0.2}
train:
  epochs: 10
  batch_size: 32
  lr: 0.6
  warmup_epochs: 1
  log_every: 100
  validate_every: 700
