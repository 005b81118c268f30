# From this folder: msml-train --config own_parts.yaml
extends: demo
model:
  backbone: own_parts:PlainConvNet
  options: {channels: 32}
  segmentation: {design: own_parts:Pyramid, options: {channels: 8}}
  masking: {operator: own_parts:Gate}
occlusion:
  mix: {own_parts:Blindfold: 1, surgical_mask: 1, none: 1}
  options: {own_parts:Blindfold: {height: 0.2}}
head:
  kind: own_parts:ShrinkingMargin
  options: {s: 24, factor: 0.85}
losses:
  own_parts:MaskSparsity: {weight: 0.1}
  own_parts:StrangersApart: {weight: 2, options: {most: 0.2}}
