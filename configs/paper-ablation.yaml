# What each ablation departs from: `paper-ms1m` with the default FM operators, which are not guided.
extends: paper-ms1m
model:
  masking: {guided: false}
