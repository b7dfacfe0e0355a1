"""What entries and routes share: problems, the rules that validate them, and plans."""
