# This study compares the losses of the paper's Table 2 at full scale. It has not been run at that scale.
#
# The paper gives no settings for the baseline losses, so these settings come from the papers that introduced
# those losses.
#
#   vmffl study --config studies/paper-losses data.root=DIR model.backbone.name=res27 'validation.benchmarks=[{benchmark: lfw, root: LFW}]'
base: {extends: msceleb}
variants:
  softmax: {loss: {name: softmax}}
  center: {loss: {name: center}}
  triplet:
    - {loss: {name: softmax}, optim: {epochs: 4}}
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 1, lr: 0.001}}
  vmf:
