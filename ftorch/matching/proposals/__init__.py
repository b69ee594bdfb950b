"""From range images to pose hypotheses."""
