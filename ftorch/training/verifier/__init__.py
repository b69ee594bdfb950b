"""Training of the shipped verifier weights, on synthetic scenes of procedural shapes."""
