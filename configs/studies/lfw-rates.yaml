# This study chooses the learning rate for each loss, on identities that are held out from LFW's
# peopleDevTrain. It uses no test identities.
base: {extends: lfw-study, validation: {benchmarks: []}}
variants:
  vmf 0.03: {optim: {lr: 0.03}}
  vmf 0.1: {optim: {lr: 0.1}}
  vmf 0.3: {optim: {lr: 0.3}}
  softmax 0.03: {loss: {name: softmax}, optim: {lr: 0.03}}
  softmax 0.1: {loss: {name: softmax}, optim: {lr: 0.1}}
  softmax 0.3: {loss: {name: softmax}, optim: {lr: 0.3}}
  center 0.03: {loss: {name: center}, optim: {lr: 0.03}}
  center 0.1: {loss: {name: center}, optim: {lr: 0.1}}
  center 0.3: {loss: {name: center}, optim: {lr: 0.3}}
  triplet 0.01:
    - &softmax {loss: {name: softmax}, optim: {epochs: 8}}
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 4, lr: 0.01}}
  triplet 0.1:
    - *softmax
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 4, lr: 0.1}}
