# InsightFace's CosFace baseline (arcface_torch's glint360k_r100): IResNet-100 on Glint360K, on 8 GPUs.
# InsightFace reports an IJB-C TAR of 97.55% at FAR 1e-4, and 96.38% at FAR 1e-5. vmffl has not reproduced that.
#   torchrun --nproc-per-node 8 -m vmffl train --config cosface-glint360k-r100 data.root=DIR
extends: arcface-ms1mv3-r50
data:
  root: data/glint360k
model:
  backbone: {name: iresnet100}
loss: {margin: cosface, m: 0.4}
optim:
  weight_decay: 1e-4
