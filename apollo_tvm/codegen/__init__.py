"""From scheduled stages to TIR, and from TIR to machine code."""
