# The published recipe for CASIA-WebFace with a trained LightCNN-29: add --init MODEL.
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
