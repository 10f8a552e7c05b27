"""Support for other trainers: a plugin for Axolotl, and data files for trainers that cannot use our callbacks."""
