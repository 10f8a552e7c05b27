"""The pipeline, the callbacks and the trainer adapters: all that knows `Trainer` or TRL."""
