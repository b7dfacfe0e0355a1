"""The routes of Blackwell's block-scaled tensor cores. None has been timed, so the first that can wins."""
