# The training schedule of ftorch/shapes/verifier.pt.
seed_everything: 0
data:
  train_meshes: 35
  val_meshes: 7
  scenes_per_mesh: 32
  seed: 0
trainer:
  accelerator: cpu
  max_epochs: 6
  gradient_clip_val: 1.0
  logger: false
  enable_checkpointing: false
  num_sanity_val_steps: 0
