"""Our calls and our peers', their operands, and the values that their results are held to."""
