# `ms1m` with cheap branches: at most 10% more compute than its backbone. The segmentation
# branch first trains alone, for one epoch.
extends: ms1m
model:
  segmentation: {design: separable, width: 1, blocks: 1}
  masking: {sees_features: false, kernel: 1, blocks: 0, activation: tanh, identity_start: true}
consensus:
  beta: 20
  offset: 1
pretraining:
  length: 0.04
  lr: 0.02
