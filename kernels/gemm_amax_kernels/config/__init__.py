"""What the host knows of each kernel: its compile-time options and run-time arguments. It needs no DSL."""
