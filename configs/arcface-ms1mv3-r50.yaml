# InsightFace's ArcFace baseline (arcface_torch's ms1mv3_r50): IResNet-50 on MS1MV3, on 8 GPUs.
# InsightFace reports an IJB-C TAR of 96.37% at FAR 1e-4, and 94.47% at FAR 1e-5. vmffl has not reproduced that.
#   torchrun --nproc-per-node 8 -m vmffl train --config arcface-ms1mv3-r50 data.root=DIR
data:
  root: data/ms1m-retinaface-t1
  aligned: true
  cache: false # The decoded crops would take 195 GB.
model:
  backbone: {name: iresnet50}
  mirror: mean
loss: {kappa: 64, margin: arcface, m: 0.5, straight_through: true, init_std: 0.01, shard: true}
optim:
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  batch_size: 1024
  epochs: 20
  schedule: linear
  clip: 5
  clip_scope: backbone
run:
  log_every: 100
