# This recipe trains a small, fast network to reproduce the embeddings of a teacher model (knowledge
# distillation). The images need no labels.
#
#   vmffl train --config distill teacher.model=sface data.root=PHOTOS
data:
  root: photos
  held_out: 0.05
augment: {shift: 0.02, rotate: 3, zoom: 0.04, lighting: 0.25, erase: 0.4}
model:
  backbone: {width: 16, blocks: [0, 1, 1], batch_norm: all, affine_feature: true, downsample: 2, strided: 1, dropout: 0.1}
  crop: {template: arcface, color: rgb, detector: yunet}
  mirror: none
loss: {name: none}
optim: {name: muon, lr: 0.03, weight_decay: 0.2, batch_size: 120, epochs: 50, schedule: cosine, warmup_epochs: 1}
validation: {every_epochs: 5}
