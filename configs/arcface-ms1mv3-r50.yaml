# This recipe follows InsightFace's ArcFace baseline step for step. It trains IResNet-50 on MS1MV3, on 8 GPUs.
#
# The settings are those of ms1mv3_r50 in InsightFace's arcface_torch. InsightFace reports an IJB-C TAR of
# 96.37% at FAR 1e-4, and 94.47% at FAR 1e-5. These results have not been reproduced with vmffl.
#
#   torchrun --nproc-per-node 8 -m vmffl train --config arcface-ms1mv3-r50 data.root=DIR
extends: cosface-glint360k-r100
data:
  root: data/ms1m-retinaface-t1
model:
  backbone: {name: iresnet50}
loss: {margin: arcface, m: 0.5, straight_through: true}
optim:
  weight_decay: 5e-4
