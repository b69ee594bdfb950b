"""Recognition in range images: from a template bank to posed detections."""
