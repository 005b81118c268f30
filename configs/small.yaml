# A narrow model of the published design, for a few thousand faces on a CPU.
data:
  root: data/faces
occlusion:
  mix: {rendered: 2, rectangle: 1.5, ellipse: 1, polygon: 1, glasses: 0.5, scarf: 0.5, hand: 1, object: 1, none: 3}
augmentation:
  jitter: 0.04
model:
  input_size: 56
  width: 0.25
  blocks: [1, 1, 1, 1]
  embedding_size: 128
  dropout: 0.3
  segmentation: {width: 0.125, blocks: 1, channels: 8}
  masking: {kernel: 3, blocks: 1}
head:
  kind: cosface
  options: {s: 24, m: 0.25}
train:
  epochs: 30
  batch_size: 128
  lr: 0.8
  segmentation_lr: 0.4
  schedule: cosine
  warmup_epochs: 3
  log_every: 20
  validate_every: 400
  checkpoint_every: 100
