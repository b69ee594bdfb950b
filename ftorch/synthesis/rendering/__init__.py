"""Ray casting, range images of placed surfaces, and sensor effects."""
