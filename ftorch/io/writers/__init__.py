"""Writers of detections and data sets."""
