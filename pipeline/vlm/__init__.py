"""The engine that runs a vision-language model over a trie of prompts and answers."""
