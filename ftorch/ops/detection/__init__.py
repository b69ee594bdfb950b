"""The steps of the range detector. Each is one op on records of tensors, whose shapes do not depend on the data."""
