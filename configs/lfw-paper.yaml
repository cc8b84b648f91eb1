# This recipe runs the first 300 steps of the paper's settings on LFW's peopleDevTrain, at a constant learning
# rate of 0.1. It shows that training stalls with these settings.
#
#   vmffl download lfw data/lfw && vmffl train --config lfw-paper
extends: msceleb-exact
data:
  root: data/lfw/lfw
  include: peopleDevTrain.txt
  min_images: 2
  held_out: 0
optim: {epochs: 6, max_steps: 300, milestones: []}
run: {log_every: 10}
validation:
  every_epochs: 1000
  benchmarks:
    - {benchmark: lfw, protocol: pairsDevTest.txt}
