"""From the sums to C: scale and bias, activation, amax, quantizing, and the stores."""
