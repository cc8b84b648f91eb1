# The paper's Table 2 on LFW's peopleDevTrain. In studies/lfw-rates, a rate of 0.1 was the best for every loss.
base: {extends: lfw-study}
seeds: [0, 1, 2]
variants:
  softmax: {loss: {name: softmax}}
  center: {loss: {name: center}}
  triplet:
    - {loss: {name: softmax}, optim: {epochs: 8}, validation: {benchmarks: []}}
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 4}}
  vmf:
