# Trains on LFW's peopleDevTrain alone, and verifies pairsDevTest, whose people it never sees.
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
