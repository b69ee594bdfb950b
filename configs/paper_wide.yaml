# The design of paper.yaml (pairs in, one hidden layer, a score for each template out), made wide enough to work.
# It starts from the templates' SVD, and also learns to rank the templates of each image's best windows.
model_file: paper_wide.pt
model:
  method: paper
  views: paper
  hidden_unit_count: 192
  indexer_loss: {class_path: ftorch.training.PaperLoss, init_args: {ranking_weight: 10}}
data:
  meshes: [builtin:carrier, builtin:truck, builtin:tank]
  scene: paper
  train_scenes: 64
  val_scenes: 12
  test_scenes: 25
  batch_size: 2
trainer:
  max_epochs: 1
