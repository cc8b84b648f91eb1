# The most accurate recipe for thousands of photographs: three small networks, trained with Muon.
#   vmffl train --config small-ensemble data.root=PHOTOS
extends: small-data
augment: {shift: 0.04, rotate: 7, zoom: 0.07}
model:
  backbone: {dim: 256, blocks: [0, 1, 1], strided: 1, dropout: 0.3}
  members: 3
loss: {kappa: 16, m: 0.25}
optim: {name: muon, lr: 0.03, weight_decay: 0.2, epochs: 56}
validation: {every_epochs: 10}
