# What the LFW studies share: a smaller network than lfw-dev's, no margin, and 612 steps.
extends: lfw-dev
model:
  backbone: {width: 8, downsample: 3}
loss: {margin: null, m: null}
optim: {epochs: 12}
validation:
  every_epochs: 100
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
    - {benchmark: folder, protocol: peopleDevTest.txt}
