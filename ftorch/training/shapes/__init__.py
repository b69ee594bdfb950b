"""Training of the shape verifier, on synthetic scenes of procedural shapes."""
