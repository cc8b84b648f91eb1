# This recipe fine-tunes a trained model, by default `sface`, on your own images in a few hundred small steps.
#
#   vmffl train --config finetune init=sface data.root=PHOTOS
init: sface
data:
  root: photos
  min_images: 2
  held_out_people: 0.15
loss: {kappa: 32, margin: cosface, m: 0.3}
optim:
  name: adamw
  lr: 2e-3
  relative: true
  weight_decay: 0
  batch_size: 32
  epochs: 3
  schedule: cosine
  freeze_batch_norm: true
  fit_directions: true
validation: {untrained: true, best: held_out_people/eer}
