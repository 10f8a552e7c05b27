"""What a run keeps: its checkpoints, its logs, and what identifies its data and its steps."""
