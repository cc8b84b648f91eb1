# This recipe is the base config of the LFW studies. It is `small-data` on LFW's peopleDevTrain with a smaller
# network, no margin and 612 steps.
extends: small-data
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
model:
  backbone: {width: 8, downsample: 3}
loss: {margin: null, m: null}
optim: {epochs: 12, kappa_rate: 0.001}
validation:
  every_epochs: 100
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
    - {benchmark: folder, protocol: peopleDevTest.txt}
