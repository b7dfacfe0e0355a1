"""Few block-scaled rows on tcgen05: the main loop of `sm100/`, and the epilogue of `streaming/`."""
