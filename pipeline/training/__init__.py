"""Training on cached teachers: the base class of methods, a run, its batches, losses and loop."""
