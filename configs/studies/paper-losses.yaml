# The paper's Table 2. It gives no settings for the baselines: those here are their own papers', and untried at this scale.
#   vmffl study --config studies/paper-losses data.root=DIR model.backbone.name=res27 'validation.benchmarks=[{benchmark: lfw, root: LFW}]'
base: {extends: msceleb}
variants:
  softmax: {loss: {name: softmax}}
  center: {loss: {name: center}}
  triplet:
    - {loss: {name: softmax}, optim: {epochs: 4}}
    - {loss: {name: triplet}, data: {per_person: 4}, optim: {epochs: 1, lr: 0.001}}
  vmf:
