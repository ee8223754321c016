# ghostgraft search --space examples/space.yaml --data my-data --model yolov5s-classic --out runs/mixed
sites:
  backbone: [ghost, ghostv2]
  neck: [ghost, dcn]
exclude: [1-3]
