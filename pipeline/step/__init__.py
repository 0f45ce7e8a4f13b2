"""Building one step. The stages, the commands and the Python API all come through here."""
