# This recipe follows InsightFace's CosFace baseline step for step. It trains IResNet-100 on Glint360K, on 8
# GPUs.
#
# The settings are those of glint360k_r100 in InsightFace's arcface_torch. InsightFace reports an IJB-C TAR of
# 97.55% at FAR 1e-4, and 96.38% at FAR 1e-5. These results have not been reproduced with vmffl.
#
#   torchrun --nproc-per-node 8 -m vmffl train --config cosface-glint360k-r100 data.root=DIR
data:
  root: data/glint360k
  aligned: true
  cache: false # The decoded crops would take 640 GB.
model:
  backbone: {name: iresnet100}
  mirror: mean
loss: {kappa: 64, margin: cosface, m: 0.4, init_std: 0.01, shard: true}
optim:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1e-4
  batch_size: 1024
  epochs: 20
  schedule: linear
  clip: 5
  clip_scope: backbone
run:
  log_every: 100
