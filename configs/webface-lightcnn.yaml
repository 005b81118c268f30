# CASIA-WebFace on the published schedule, from a trained LightCNN-29: add --init MODEL. Unlike the
# published run, which is `paper-lightcnn`, it adds a warm-up and an EMA teacher.
extends: webface
model:
  backbone: lightcnn29
  dropout: 0
head:
  kind: softmax
train:
  epochs: 35
  lr: 0.008
  milestones: [14]
  gamma: 0.3162
