# What the LFW studies share: a quarter of lfw-dev's network, no margin, and only the held-out people to validate on.
extends: lfw-dev
model:
  backbone: {width: 8, downsample: 3}
loss: {margin: null, m: null}
optim: {epochs: 12}
validation: {every_epochs: 100, benchmarks: []}
