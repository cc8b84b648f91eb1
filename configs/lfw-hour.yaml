# small-ensemble on all of LFW's peopleDevTrain: an hour on two cores. It never trains on the test people.
#   vmffl download lfw data/lfw && vmffl train --config lfw-hour
extends: small-ensemble
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
  held_out_people: 0
optim: {max_steps: 3300} # 60 of the 68 epochs, by when the rate is down to a thirtieth
validation:
  every_epochs: 1000
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
    - {benchmark: folder, protocol: peopleDevTest.txt}
