# This recipe trains one small network from scratch with SGD, for data sets of thousands of images, on which
# the paper's settings stall. It is faster than `small-ensemble`, but less accurate.
#
#   vmffl train --config small-data data.root=PHOTOS
data:
  root: photos
  min_images: 2
  held_out_people: 0.08
augment: {shift: 0.04, rotate: 7, zoom: 0.07, lighting: 0.25, erase: 0.4}
model:
  backbone: {dim: 128, width: 16, blocks: [0, 1, 1, 1], batch_norm: all, downsample: 2}
  mirror: mean
loss: {kappa: 16, margin: cosface, m: 0.25}
optim:
  lr: 0.1
  kappa_rate: null
  weight_decay: 1e-3
  batch_size: 120
  epochs: 28
  schedule: cosine
  warmup_epochs: 1
validation: {every_epochs: 4}
