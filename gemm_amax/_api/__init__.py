"""The entries. Each checks its arguments, describes a problem, and runs the plan that a route made for it."""
