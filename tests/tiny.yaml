# A YOLOv5 in miniature, quick to train. Its sites are 1, 2, 3, 4, 7 and 8.
nc: 4
backbone:
  - [-1, 1, Conv, [16, 5, 4]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C3, [32]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, C3, [64]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 1, C3, [32, False]]
  - [-1, 1, Conv, [32, 1, 1]]
  - [[8], 1, Detect, [nc]]
