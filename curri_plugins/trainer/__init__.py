"""The callbacks, and all else that knows `Trainer` or TRL."""
