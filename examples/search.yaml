# ghostgraft search examples/search.yaml --data my-data --model best.pt --out runs/parts
#
# The keys are the flags of `ghostgraft search`, and a flag takes precedence.
strategy: optuna
trials: 96
max-drop: 0.5
gpus-per-trial: 0.5
