# Teach a trained recogniser to cope with occlusion, in its own embedding space and without labels.
# msml-harden runs this recipe, as does: msml-train --config harden --init MODEL --set data.root=FACES
hardening:
  enabled: true
data:
  validation: []
occlusion:
  mix: {rendered: 2, rectangle: 3, ellipse: 1, polygon: 1, glasses: 0.3, scarf: 0.4, hand: 1.2, object: 1, patch: 0.6, textured: 3.5}
augmentation:
  jitter: 0.03
  reframe: 0.15
  lighting: false
model:
  segmentation: {design: features, width: null, blocks: 1}
  # For the other designs, which must start as the identity too.
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
head:
  kind: none
distillation:
  teacher: init
  embedding_weight: 1
  stage_weight: 0.4
train:
  epochs: 4
  batch_size: 8
  optimizer: soap
  weight_decay: 0
  lr: 0.016
  segmentation_lr: 0.04
  freeze_backbone: true
  freeze_batch_norm: true
  schedule: polynomial
  power: 1
  warmup_epochs: 0.06
  compile: false
  log_every: 25
  validate_every: 4000
  checkpoint_every: 100
  keep_checkpoints: 2
