# `small`, with at most 10% more arithmetic than its backbone.
extends: small
model:
  segmentation: {width: 0.25}
