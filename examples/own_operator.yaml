# What the runs of own_operator.sh share: a toy network, with the published FM operator.
extends: small
data: {root: data, check_alignment: false}
model:
  masking: {kernel: 3, blocks: 2, activation: sigmoid, identity_start: false}
train: {epochs: 15, batch_size: 32}
