# This recipe trains a confidence head, which predicts a κ for each face, on top of a frozen model
# (HypersFace). Give it the images that the model was trained on.
#
#   vmffl train --config confidence init=RUN/model.safetensors data.root=PHOTOS
stage: confidence
data:
  root: photos
  min_images: 2
  held_out_people: 0.08
augment: {degrade: 0.6}
optim: {name: adamw, lr: 3e-3, weight_decay: 1e-2, batch_size: 120, epochs: 10, schedule: cosine, warmup_epochs: 0.5}
validation: {every_epochs: 10}
