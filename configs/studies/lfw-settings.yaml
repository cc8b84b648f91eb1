# This study compares the settings of the paper's §4.3 at a small scale, on LFW's peopleDevTrain.
#
# The numbers of epochs are chosen so that every run has about 612 steps.
base: {extends: lfw-study}
variants:
  vmf:
  kappa 4: {loss: {kappa: 4}}
  kappa 64: {loss: {kappa: 64}}
  kappa learned: {loss: {learn_kappa: true}}
  relu: {model: {backbone: {activation: relu}}}
  l2 softmax: {loss: {name: l2_softmax}}
  unit softmax: {loss: {name: unit_softmax}}
  min images 1: {data: {min_images: 1}, optim: {epochs: 8}}
  min images 5: {data: {min_images: 5}, optim: {epochs: 18}}
