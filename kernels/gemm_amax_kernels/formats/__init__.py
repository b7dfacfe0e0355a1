"""From a format's stored bytes to an MMA's operand, and from values to scales."""
