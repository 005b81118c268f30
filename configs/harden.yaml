# Teach a trained recogniser to cope with occlusion, in its own embedding space and without labels.
# msml-harden runs this recipe, as does: msml-train --config harden --init MODEL --set data.root=FACES
needs_init: true
hardening:
  enabled: true
  realigner: true
data:
  validation: []
occlusion:
  mix: {worn_mask: 2, worn: 4, sunglasses: 0.5, rectangle: 3, ellipse: 0.4, polygon: 0.4, scarf: 0.3, hand: 0.7, object: 0.5, patch: 0.3, textured: 1.8}
augmentation:
  jitter: 0.03
  reframe: 0.15
  lighting: false
model:
  segmentation: {design: features}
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
  lr: 0.018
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
  keep_checkpoints: 1
