# This recipe is a shorter version of `lfw-hour` with a single network. It trains only on LFW's peopleDevTrain
# and validates on pairsDevTest, whose identities are not in the training set.
#
#   vmffl download lfw data/lfw && vmffl train --config lfw-dev
extends: small-ensemble
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
model:
  backbone: {strided: null}
  members: 1
optim: {epochs: 28}
validation:
  every_epochs: 14
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
