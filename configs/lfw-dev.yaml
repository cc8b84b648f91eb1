# Trains on LFW's peopleDevTrain alone, and verifies pairsDevTest, whose people it never sees.
#   vmffl download lfw data/lfw && vmffl train --config lfw-dev
extends: small-data
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
validation:
  every_epochs: 14
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
