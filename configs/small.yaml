# A narrow model, for a few thousand faces on a CPU.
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
  # At this size the published branch is slower to train, and finds less.
  segmentation: {design: lite, width: 0.5, blocks: 1}
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
head:
  kind: cosface
  options: {s: 24, m: 0.25}
consensus:
  beta: 20
train:
  epochs: 38
  batch_size: 128
  lr: 0.8
  segmentation_lr: 0.5
  weight_decay: 1.5e-3
  schedule: cosine
  warmup_epochs: 2
  log_every: 20
  validate_every: 400
  checkpoint_every: 100
