"""`logitbank bench`: our paths against their baselines, in interleaved runs."""
