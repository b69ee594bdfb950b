# Parts piled in a container, seen from above by a depth camera or an industrial scanner.
# For your own: --data.meshes '[bolt.ply]' --data.units mm, and --data.backgrounds DIR for your sensor.
# This stand-in is a vehicle, in a container to match.
model_file: bin.pt
data:
  meshes: [builtin:tank]
  scene: bin
  train_scenes: 96
  val_scenes: 16
  batch_size: 1
trainer:
  max_epochs: 4
  log_every_n_steps: 16
  callbacks: [{class_path: ftorch.training.DetectionImageLogger}]
