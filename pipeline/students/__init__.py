"""Students: image features and a question in, logits out, with a head that can grow."""
