# A few seconds of training, to check an installation.
model_file: smoke.pt
data:
  meshes: [builtin:van]
  scene: {preset: ground, size: [48, 96], objects: [1, 2]}
  train_scenes: 16
  val_scenes: 5
  test_scenes: 5
trainer:
  max_epochs: 1
  log_every_n_steps: 1
