# Continue from a model file or a checkpoint: --model.start_from vehicles.pt, and then one or both of
#   --data.folder DIR       your own range images, with or without truth.jsonl
#   --data.meshes '[...]'   the model's meshes and any new ones
model_file: finetuned.pt
model:
  learning_rate: 0.3
trainer:
  max_epochs: 4
  log_every_n_steps: 4
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: val/loss, patience: 2, strict: false}
