"""The main loop on SM120's block-scaled `mma.sync`."""
