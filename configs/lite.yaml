# `small` with the lite design: at most 10% more arithmetic than its backbone.
extends: small
model:
  segmentation: {design: lite, width: 0.25, blocks: 1}
  masking: {kernel: 1, blocks: 0, activation: tanh, identity_start: true}
