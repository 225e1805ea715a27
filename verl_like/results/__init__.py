"""What a step or a validation shows: metrics and dumps. Internal."""
