# `ms1m` with the lite design: at most 10% more arithmetic than its backbone.
extends: ms1m
model:
  segmentation: {design: lite, width: 1, blocks: 1}
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
