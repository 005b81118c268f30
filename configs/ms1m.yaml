# IResNet-18 with ArcFace on MS1MV3, on the published schedule, stated for 4 GPUs. Unlike the
# published run, which is `paper-ms1m`, it adds a warm-up and an EMA teacher, and is not
# guided.
data:
  root: data/ms1m-retinaface-t1
model:
  backbone: iresnet18
head:
  kind: arcface
  options: {s: 64, m: 0.48}
distillation:
  teacher: ema
train:
  epochs: 25
  batch_size: 256
  lr: 0.1
  schedule: steps
  milestones: [10, 16, 21]
  gamma: 0.1
  # The rate grows with the total batch: on eight GPUs it is 0.4.
  warmup_epochs: 1
