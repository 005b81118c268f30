# Label-free distillation of every weight, as the first release's harden recipe did it.
occlusion:
  mix: {rendered: 2, rectangle: 2.5, ellipse: 2, polygon: 1, glasses: 0.5, scarf: 0.5, hand: 1, object: 1, patch: 1, none: 3}
augmentation:
  jitter: 0.04
model:
  segmentation: {design: lite, width: null, blocks: 1}
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
head:
  kind: none
consensus:
  beta: 20
distillation:
  teacher: init
  embedding_weight: 1
train:
  epochs: 24
  batch_size: 64
  optimizer: adamw
  weight_decay: 0
  lr: 0.03
  masking_lr: 0.03
  fit_lr_to_backbone: true
  segmentation_lr: 0.1
  schedule: cosine
  warmup_epochs: 1
  validate_every: 2000
  checkpoint_every: 200
