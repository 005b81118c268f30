# The size of `small`, with at most 10% more compute than its backbone. It trains in three
# stages: a plain teacher on clean faces, the segmentation branch, and then the model itself.
extends: small
occlusion:
  mix: {rendered: 2, rectangle: 1.5, ellipse: 1, polygon: 1, glasses: 0.5, scarf: 0.5, hand: 1, object: 1, patch: 2, none: 3}
model:
  segmentation: {design: separable, width: 0.25}
  masking: {sees_features: false}
consensus:
  offset: 1
pretraining:
  length: 2
distillation:
  teacher: clean
  embedding_weight: 15
train:
  epochs: 32
