#!/usr/bin/env bash
# An FM operator of your own against the published one, over three seeds, on made-up people.
# Run it in a copy of this folder. Its arguments are further settings, such as train.epochs=2.
set -e

python draw_people.py faces
msml-pack faces/people faces/known data --holdout 0.2 --no-align

for seed in 0 1 2; do
  msml-train --config own_operator.yaml --output runs/published-$seed --set seed=$seed "$@"
  msml-train --config own_operator.yaml --output runs/gate-$seed --set seed=$seed "$@" \
    model.masking.operator=own_parts:Gate 'losses={own_parts:MaskSparsity: {weight: 0.1}}'
done

msml-snapshot runs/gate-0 data/pairs.bin --trust own_parts:Gate \
  --occ --by-stage --limit 6 --output masks
msml-eval runs/{published,gate}-{0,1,2}/model.safetensors --trust own_parts:Gate \
  --pairs data/pairs.bin --block 0.3 --output report
