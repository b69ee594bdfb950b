# Objects among others on a table, seen by a depth camera.
# For your own: --data.meshes '[drill.ply, mug.ply]' --data.units mm. These stand-ins are vehicles, on a table to match.
model_file: tabletop.pt
data:
  meshes: [builtin:car, builtin:tank]
  scene: kinect
  train_scenes: 96
  val_scenes: 16
  batch_size: 1
trainer:
  max_epochs: 4
  log_every_n_steps: 16
  callbacks: [{class_path: ftorch.training.DetectionImageLogger}]
