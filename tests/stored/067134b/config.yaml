stage: backbone
output: run
seed: 0
init: null
data:
  root: crops
  list: null
  aligned: true
  include: null
  exclude: null
  min_images: 2
  held_out: 0.0
  held_out_people: 0.0
  balance: 0.0
  per_person: 1
  cache: true
  workers: null
augment:
  mirror: true
  shift: 0.04
  rotate: 7.0
  zoom: 0.07
  lighting: 0.25
  erase: 0.4
  degrade: 0.0
model:
  crop:
    template: 112x96
    size: null
    color: grey
    face: central
    detector: mtcnn
  channel_order: rgb
  mean: 127.5
  std: 127.5
  mirror: mean
  output: null
  backbone:
    name: res27
    dim: 8
    width: 2
    blocks:
    - 0
    - 1
    - 0
    - 0
    activation: null
    padding: null
    batch_norm: all
    downsample: 8
    strided: 1
    dropout: null
    affine_feature: false
  members: 2
loss:
  name: vmf
  kappa: 16.0
  learn_kappa: false
  margin: cosface
  m: 0.25
  shard: false
  sample_rate: 1.0
  center_weight: 0.008
  triplet_margin: 0.2
  class_prior: false
  init_std: null
  label_smoothing: 0.0
  sub_centers: 1
teacher:
  model: null
  weight: 1.0
  preprocessing: null
optim:
  name: muon
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.001
  batch_size: 13
  accumulate: 1
  epochs: 3
  max_steps: 2
  schedule: cosine
  milestones:
  - 2.0
  - 3.0
  - 4.0
  warmup_epochs: 1.0
  warmup_steps: 0
  clip: null
  clip_scope: all
  freeze: []
  freeze_batch_norm: false
  ema: null
  relative: false
  fit_directions: false
run:
  device: cpu
  precision: fp32
  channels_last: true
  compile: false
  log_every: 20
  checkpoint_every: 2000
  tensorboard: false
  sync_batch_norm: false
validation:
  benchmarks: []
  every_epochs: 4
  every_steps: null
  untrained: false
  best: null
