# Vehicles in far LADAR images and in LiDAR scans of streets.
# For your own: --data.meshes '[sedan.ply, suv.ply]' --data.units m, and --data.scene street if that is your sensor.
model_file: vehicles.pt
data:
  meshes: [builtin:carrier, builtin:truck, builtin:tank]
  scene: [ground, street]
  train_scenes: 256
  val_scenes: 32
trainer:
  max_epochs: 4
  log_every_n_steps: 16
  callbacks: [{class_path: ftorch.training.DetectionImageLogger}]
