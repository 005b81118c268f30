data:
  synthetic: {kind: noise, classes: 10, images: 42, size: 32}
  workers: 0
occlusion:
  mix: {rectangle: 2, ellipse: 1, none: 1}
model:
  input_size: 16
  width: 0.0625
  blocks: [1, 1, 1, 1]
  embedding_size: 16
  dropout: 0.2
  segmentation: {width: 0.0625, blocks: 1, channels: 4}
  masking: {kernel: 1, blocks: 0}
head:
  kind: cosface
  options: {s: 8, m: 0.2}
train:
  device: cpu
  precision: float32
  epochs: 3
  batch_size: 4
  lr: 2
  segmentation_lr: 1
  schedule: cosine
  warmup_epochs: 0.5
  log_every: 1
  checkpoint_every: 10
