# This study compares the settings of the paper's §4.3 and Table 9 at full scale. It has not been run at that
# scale.
#
#   vmffl study --config studies/paper-settings data.root=DIR 'validation.benchmarks=[{benchmark: lfw, root: LFW}]'
base: {extends: msceleb}
variants:
  kappa 16:
  kappa 4: {loss: {kappa: 4}}
  kappa 64: {loss: {kappa: 64}}
  kappa learned: {loss: {learn_kappa: true}}
  relu: {model: {backbone: {activation: relu}}}
  l2 softmax: {loss: {name: l2_softmax}}
  unit softmax: {loss: {name: unit_softmax}}
  min images 10: {data: {min_images: 10}}
  min images 50: {data: {min_images: 50}}
  min images 70: {data: {min_images: 70}}
  min images 100: {data: {min_images: 100}}
