# The paper's first 300 steps, with the rate held at 0.1, on LFW's peopleDevTrain. They stall.
#   vmffl download lfw data/lfw && vmffl train --config lfw-paper
extends: msceleb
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
