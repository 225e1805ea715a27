"""The memory planner: from settings, model shapes and hardware to what each role does. Internal."""
