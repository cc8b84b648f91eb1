# This study compares the losses of the paper's Table 2 at a small scale, on LFW's peopleDevTrain.
#
# The learning rate is 0.1, which was the best for every loss in studies/lfw-rates.
base: {extends: lfw-study}
seeds: [0, 1, 2]
variants:
  softmax: {loss: {name: softmax}}
  center: {loss: {name: center}}
  triplet:
    - {loss: {name: softmax}, optim: {epochs: 8}, validation: {benchmarks: []}}
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 4}}
  vmf:
