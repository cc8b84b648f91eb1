# This recipe trains `small-ensemble` on the identities of LFW's peopleDevTrain that have two or more images,
# and holds none out. It never trains on the test identities.
#
#   vmffl download lfw data/lfw && vmffl train --config lfw-hour
extends: small-ensemble
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
  held_out_people: 0
optim: {max_steps: 3300} # This is 60 of the 68 epochs. The learning rate has then fallen to about 1/30.
validation:
  every_epochs: 1000
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
    - {benchmark: folder, protocol: peopleDevTest.txt}
