# The first stage of ftorch/matching/verifier_weights.pth. finetune.yaml is the second.
seed_everything: 0
data:
  task_counts: [18, 18, 270]
  cache_directory: out/verifier_examples
  num_workers: 2
  seed: 0
trainer:
  max_epochs: 9
  devices: 1
  reload_dataloaders_every_n_epochs: 1
  num_sanity_val_steps: 0
  gradient_clip_val: 1
  enable_checkpointing: false
  logger: {class_path: CSVLogger, init_args: {save_dir: out, name: verifier_logs}}
