# This is the most accurate recipe for training from scratch on thousands of images, on which the paper's
# settings stall. It trains an ensemble of three small networks with the Muon optimiser.
#
#   vmffl train --config small-ensemble data.root=PHOTOS
extends: small-data
augment: {shift: 0.02, rotate: 3, zoom: 0.04}
model:
  backbone: {dim: 256, blocks: [0, 1, 1], strided: 1, dropout: 0.3}
  members: 3
loss: {kappa: 24, m: 0.35}
optim: {name: muon, lr: 0.03, weight_decay: 0.2, epochs: 68}
validation: {every_epochs: 10}
