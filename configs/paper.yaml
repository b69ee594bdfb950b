# The indexer of Stevens, Anderson and Beveridge (1997): one network of 5 hidden units for each of three vehicles,
# trained on every window of 250 scenes, split 80/10/10, for 12 epochs of SGD at rate 1e-4 and momentum 0.1.
model_file: paper.pt
model:
  method: paper
  views: paper
data:
  meshes: [builtin:carrier, builtin:truck, builtin:tank]
  scene: paper
  train_scenes: 200
  val_scenes: 25
  test_scenes: 25
  new_scenes: false
  batch_size: 1
trainer:
  max_epochs: 12
