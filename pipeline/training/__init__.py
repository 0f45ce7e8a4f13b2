"""Training on cached teachers: the method seam, a run, the loss and the one loop."""
