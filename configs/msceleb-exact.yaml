# This recipe has the paper's exact settings (Hasnat et al., §4.1) for training Res-27 on the cleaned
# MS-Celeb-1M. Training stalls at the start with them, which `msceleb` avoids.
#
#   vmffl train --config msceleb-exact data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
data:
  root: data/msceleb
  min_images: 30
  held_out: 0.05
loss:
  kappa: 16
optim:
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  batch_size: 120
  epochs: 5
  schedule: steps
  milestones: [2, 3, 4]
run:
  log_every: 100
