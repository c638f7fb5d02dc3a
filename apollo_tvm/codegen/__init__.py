"""Writing TIR, as far as all targets do it alike."""
