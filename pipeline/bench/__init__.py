"""`logitbank bench`: our paths against their rivals, in interleaved runs."""
