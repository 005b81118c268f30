# CASIA-WebFace on the published schedule, from a trained IResNet-50: add --init MODEL. Unlike the
# published run, which is `paper-webface`, it adds a warm-up and an EMA teacher.
needs_init: true
data:
  root: data/webface
occlusion:
  # 20% surgical masks. Half of the other faces stay clean, and the rest take the usual mix.
  mix: {rendered: 3.5, rectangle: 1, ellipse: 1, polygon: 1, glasses: 1, scarf: 1, object: 1, none: 8}
model:
  backbone: iresnet50
  dropout: 0.4
head:
  kind: cosface
  options: {s: 64, m: 0.4}
train:
  epochs: 40
  batch_size: 256
  lr: 0.01
  milestones: [9, 24]
  gamma: 0.1
  warmup_epochs: 1
