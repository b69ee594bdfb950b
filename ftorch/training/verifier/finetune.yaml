# The second stage of ftorch/matching/verifier_weights.pth. Give the result of config.yaml as --model.start_from.
model:
  learning_rate: 0.001
  scorer_learning_rate: 0  # fine-tuned evidence scorers prune the best poses of thin parts
data:
  task_counts: [270]
  extra_tasks: {artifacts: [270, 316], household: [400, 436]}
  extra_weight: 4.5
trainer:
  max_epochs: 1
